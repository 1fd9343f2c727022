"""Puts Spotweld's operators into other libraries' models."""

import logging
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from spotweld._scheme import Scheme
from spotweld.integrations import _fp8
from spotweld.integrations._plan import Plan, matches
from spotweld.integrations._sampler import Sampler

__all__ = ["Sampler", "accelerate"]

_Model = TypeVar("_Model")


def accelerate(
    model: _Model, *, quant: Scheme | None = None, skip: str | Iterable[str] = ()
) -> _Model:
    """Makes a model use the fused operators, in place, and returns it, for inference only.

    Parameters keep their names and hooks keep running. A line in the "spotweld" log says what was
    replaced; it goes to stderr if logging is not set up. A second call leaves what the first did.

    Args:
        model: diffusers' Wan, or transformers' Llama, Mistral, Qwen2, Qwen3 or GPT-2. It may be a
            pipeline or module that holds such models, or one of their blocks.
        quant: `FP8_GROUP` quantizes the blocks' linear layers in blocks of 128 x 128, and `FP8_ROW`
            by channel. Their plain weights are freed. An FP8 checkpoint's layers are taken as they
            are, with or without it.
        skip: Modules whose linears keep their dtype. Each is a run of parts of a dotted name, with
            wildcards: "down_proj", "layers.0" or "blocks.*.attn2".

    Raises:
        ValueError: Nothing in the model is known, or it cannot be accelerated as it stands. The
            model is left untouched.
    """
    scheme, patterns = _fp8.weight_scheme(quant), _patterns(skip)
    plan = Plan(scheme, patterns)
    for name, root in _roots(model).items():
        plan.add(name, root)
    if not plan.blocks:
        raise ValueError(
            "accelerate: model must be or hold transformers' Llama, Mistral, Qwen2, Qwen3 or "
            f"GPT-2, or diffusers' WanTransformer3DModel, got {type(model).__name__}"
        )
    for pattern in patterns:
        if not any(matches(name, pattern) for name in plan.names):
            raise ValueError(f"accelerate: skip must name modules of the model, got {pattern!r}")
    plan.run()

    logger = logging.getLogger("spotweld")
    if logger.hasHandlers() or logger.level != logging.NOTSET:
        logger.info(plan.summary())
    else:
        print(f"spotweld.{plan.summary()}", file=sys.stderr)
    return model


def _patterns(skip: Any) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ValueError(f"accelerate: skip must hold names, got {type(pattern).__name__}")
    return patterns


def _roots(model: object) -> dict[str, nn.Module]:
    """By name: the module itself, or those of a diffusers or transformers pipeline."""
    if isinstance(model, nn.Module):
        return {"": model}
    parts = getattr(model, "components", None) or {"model": getattr(model, "model", None)}
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
