"""Fused forms of the two layers that transformers defines for itself."""

from typing import Any

from torch import Tensor
from transformers import pytorch_utils

from spotweld._blocks.linears import PlainLinear
from spotweld._blocks.specs import DecoderSpec
from spotweld._patching.replacing import replaces
from spotweld.nn._norms import RowNorm, as_operand
from spotweld.norm import add_rmsnorm, rmsnorm


class DecoderRMSNorm(RowNorm):
    """The RMSNorm of which each family has its own copy."""

    weight: Tensor
    _spec: DecoderSpec

    def _operator(self, *operands: Any, quant: Any) -> Any:
        return rmsnorm(*operands, weight_offset=self._spec.weight_offset, quant=quant)

    def _add_operator(self, *operands: Any, quant: Any) -> Any:
        return add_rmsnorm(*operands, weight_offset=self._spec.weight_offset, quant=quant)

    def _arguments(self, x: Tensor) -> tuple[Any, ...]:
        weight = self._parameters.get("weight")  # A parametrized weight is not there.
        eps = getattr(self, self._spec.norm_eps)
        return as_operand(self.weight if weight is None else weight, x), eps


@replaces(pytorch_utils.Conv1D)
class Conv1D(PlainLinear, pytorch_utils.Conv1D):  # type: ignore[misc]
    """A linear layer with an `[in, out]` weight, stored column-major as the kernels need it."""

    is_transposed = True

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Saves a row-major copy, because safetensors takes only contiguous tensors."""
        super()._save_to_state_dict(state, prefix, keep_vars)
        if not keep_vars:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].contiguous()
