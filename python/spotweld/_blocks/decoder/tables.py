"""The module that makes RoPE's tables for a forward pass.

The stock code launches a kernel for each step of the formula. This one takes three: the angles,
their cosines and their sines. It never waits for the GPU, so a CUDA graph can hold it.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from spotweld._blocks.specs import RotarySpec

_CONTEXT = "original_max_position_embeddings"

_constants: WeakKeyDictionary[nn.Module, dict[object, Tensor]] = WeakKeyDictionary()
"""What each module has derived from its settings. A graph may read them, so none is dropped."""


class RotaryEmbedding(nn.Module):
    _spec: RotarySpec
    config: Any
    mrope_section: list[int]
    recomposition_frequencies: Callable[[Tensor], Tensor]
    rope_type: Any

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        kind = self.rope_type if layer_type is None else self.rope_type[layer_type]
        if "dynamic" in kind or is_compiling() or type(position_ids) is not Tensor:
            return super().forward(x, position_ids, *filter(None, [layer_type]))
        prefix = "" if layer_type is None else f"{layer_type}_"
        if kind == "longrope":
            short = getattr(self, f"{prefix}original_inv_freq").to(x.device)
            frequencies = self._long_or_short(short, position_ids, layer_type)
        else:
            frequencies = getattr(self, f"{prefix}inv_freq")
        frequencies = frequencies.to(x.device, torch.float32)
        if self._spec.multimodal:
            positions = self._positions_by_pair(position_ids, len(frequencies))
        else:
            positions = position_ids.unsqueeze(-1)
        angles = (positions.unsqueeze(-2) * frequencies.expand(2, -1)).flatten(-2)
        dtype = torch.float32 if self._spec.float32 else x.dtype
        return _cos_and_sin(angles, getattr(self, f"{prefix}attention_scaling"), dtype)

    def is_dynamic(self) -> bool:
        """Whether the frequencies follow the text's length, which the host must then read."""
        kinds = self.rope_type.values() if isinstance(self.rope_type, dict) else [self.rope_type]
        return any("dynamic" in kind for kind in kinds)

    def fusion_status(self) -> tuple[str, str]:
        """The state and the reason that `report` shows."""
        if self.is_dynamic():
            return "partly fused", "Dynamic RoPE scaling runs its own code, which waits for the GPU"
        return "fused", ""

    def _long_or_short(self, short: Tensor, positions: Tensor, layer_type: str | None) -> Tensor:
        """LongRoPE takes other frequencies once any position is past the original context."""
        rope = self.config.rope_parameters
        rope = rope if layer_type is None else rope[layer_type]

        def long() -> Any:
            options: Any = {"seq_len": rope[_CONTEXT] + 1, "layer_type": layer_type}
            return ROPE_INIT_FUNCTIONS["longrope"](self.config, **options)[0]

        frequencies = self._constant(repr(rope), short.device, long)
        return torch.where(positions.max() >= rope[_CONTEXT], frequencies, short)

    def _positions_by_pair(self, positions: Tensor, pairs: int) -> Tensor:
        """Gives each pair of columns its token's time, height or width, as `[B, S, pairs]`."""

        def axes() -> Tensor:
            numbers = torch.arange(3).view(3, 1, 1, 1).repeat(1, 1, 1, pairs)
            return self.recomposition_frequencies(numbers)[0, 0, :pairs]

        chosen = self._constant(tuple(self.mrope_section), positions.device, axes)
        return positions.expand(3, -1, -1).permute(1, 2, 0).index_select(-1, chosen)

    def _constant(self, key: object, device: torch.device, make: Callable[[], Tensor]) -> Tensor:
        known = _constants.setdefault(self, {})
        if (key, device) not in known:
            known.setdefault((key, device), make().to(device))
        return known[key, device]


def _cos_and_sin(angles: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Computes in float32, and rounds to `dtype` in the last kernel."""
    tables = angles.new_empty((2, *angles.shape), dtype=dtype)
    unscaled = tables if scale == 1 else torch.empty_like(tables, dtype=angles.dtype)
    torch.cos(angles, out=unscaled[0])
    torch.sin(angles, out=unscaled[1])
    if scale != 1:
        torch.mul(unscaled, scale, out=tables)
    return tables[0], tables[1]
