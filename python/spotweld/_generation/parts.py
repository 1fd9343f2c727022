"""Finds the parts of a transformers model that the loop needs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from spotweld._blocks import speed
from spotweld._blocks.decoder.attention import DecoderAttention


@dataclass(frozen=True)
class Parts:
    path: list[Any]
    """The modules from the whole model down to the decoder, which holds the blocks."""

    @property
    def model(self) -> Any:
        return self.path[0]

    @property
    def decoder(self) -> Any:
        return self.path[-1]

    @cached_property
    def embeddings(self) -> Tensor:
        return next(self.decoder.parameters())  # type: ignore[no-any-return]

    @property
    def device(self) -> torch.device:
        return self.embeddings.device

    @cached_property
    def modules(self) -> list[Any]:
        """What a step runs besides the path: the head, and everything inside the decoder."""
        modules = [self.model.get_output_embeddings(), *self.decoder._modules.values()]
        for module in modules:  # The list grows. This is five times as fast as `modules()`.
            if module is not None and module._modules:
                modules += module._modules.values()
        return [module for module in modules if module is not None]

    @cached_property
    def attentions(self) -> list[Any]:
        return [module for module in self.modules if isinstance(module, DecoderAttention)]

    @property
    def modeling(self) -> str:
        """The Python module of the decoder's family."""
        return str(self.attentions[0]._modeling.__name__)

    @cached_property
    def windows(self) -> dict[int, int | None]:
        return {a.layer_idx: a._spec.window and a._spec.window(a) for a in self.attentions}

    @cached_property
    def ropes(self) -> list[dict[str, Any]]:
        """The parameters of each rotary embedding. A type of layer may have its own."""
        ropes = getattr(self.decoder.config, "rope_parameters", None) or {}
        return [ropes] if "rope_type" in ropes else list(filter(None, ropes.values()))

    def is_attention_faster(self, *, is_decoding: bool) -> bool:
        weight, head_dim = self.embeddings, self.attentions[0].head_dim
        return speed.is_attention_faster(
            speed.kernels_of(weight), weight.dtype, head_dim, is_decoding
        )


def find_parts(model: nn.Module) -> Parts | None:
    """None if the model has no list of blocks with a fused attention."""
    paths = [[model]]
    for path in paths:  # The list grows.
        for child in path[-1].children():
            if not isinstance(child, nn.ModuleList):
                paths.append([*path, child])
            elif any(isinstance(module, DecoderAttention) for module in child.modules()):
                return Parts(path)
    return None
