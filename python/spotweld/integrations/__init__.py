"""Puts Spotweld's operators into other libraries' models."""

import logging
import sys
from typing import TypeVar

from torch import nn

__all__ = ["accelerate"]

_Model = TypeVar("_Model")


def accelerate(model: _Model) -> _Model:
    """Makes a model use the fused operators, in place, and returns it.

    Takes diffusers' `WanTransformer3DModel`, a pipeline or module that holds one, or one of its
    blocks. Parameters keep their names and values, so checkpoints load and save as before. A second
    call changes nothing. The result is for inference only.

    Raises:
        ValueError: Nothing in the model is known, or it cannot be accelerated as it stands. The
            model is left untouched.
    """
    roots = [model] if isinstance(model, nn.Module) else getattr(model, "components", {}).values()
    modules = [module for root in roots if isinstance(root, nn.Module) for module in root.modules()]
    blocks = 0
    # A model from an optional library has already imported it.
    if "diffusers.models.transformers.transformer_wan" in sys.modules:
        from spotweld.integrations import _wan

        blocks = _wan.fuse_blocks(modules)
    if blocks == 0:
        raise ValueError(
            "accelerate: model must be or hold diffusers' WanTransformer3DModel, "
            f"got {type(model).__name__}"
        )
    logging.getLogger("spotweld").info("accelerate: %d Wan blocks use the fused norms", blocks)
    return model
