"""A DiT block, with each gate, residual add, norm and modulation fused into one launch.

No fusion reaches into the next block. That would save only 2 of the 38 bytes that a block moves for
each element, and would hide the hidden states from caches and hooks between the blocks.
"""

import warnings
from typing import Any

import torch
from diffusers.models.normalization import FP32LayerNorm
from torch import Tensor, nn

from spotweld._blocks.dit.attention import query_scheme
from spotweld._blocks.dit.feed_forward import FeedForward
from spotweld._blocks.linears import Activations
from spotweld._blocks.specs import DiTSpec
from spotweld._patching.modules import is_fusable
from spotweld.nn._distributed import gathered
from spotweld.nn._norms import as_operand
from spotweld.norm import gated_residual, modulated_layernorm

_UNFUSED_WARNING = (
    "spotweld: a {} block's norm was replaced, patched, hooked or wrapped, as sequential CPU "
    "offload does. The fused norms would bypass that, so the block runs diffusers' own code."
)


class DiTBlock(nn.Module):
    _spec: DiTSpec
    _processor_class: type
    _modules: dict[str, Any]

    def forward(
        self, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
    ) -> Any:
        spec, modules = self._spec, self._modules
        attention, cross_attention, feed_forward = [modules[name] for name in spec.sublayers]
        norm1, norm2, norm3 = [modules[name] for name in spec.norms]
        if not _are_fusable(norm1, norm2, norm3):
            if not torch.compiler.is_compiling():
                warnings.warn(_UNFUSED_WARNING.format(spec.name), stacklevel=1)
            return super().forward(hidden_states, encoder_hidden_states, temb, rotary_emb)

        x = hidden_states
        # Each of the six vectors is a slot of temb plus a row of the table, added in the kernel.
        # temb is [B, S, 6, H] with a timestep for each token, and otherwise [B, 6, H].
        slots = as_operand(temb if temb.ndim == 4 else temb.unsqueeze(1), x).unbind(2)
        table = as_operand(getattr(self, spec.modulation_table)[0], x).unbind(0)

        def modulation(shift: int, scale: int) -> dict[str, Any]:
            return {
                "shift": slots[shift],
                "shift_bias": table[shift],
                "scale": slots[scale],
                "scale_bias": table[scale],
            }

        n: Activations
        quant: Any = query_scheme(attention, self._processor_class, is_self_attention=True)
        x, n = modulated_layernorm(x, eps=norm1.eps, quant=quant, out=(x, None), **modulation(0, 1))
        attended = gathered(attention(n, None, None, rotary_emb)).to(x.dtype)

        if isinstance(norm2, nn.Identity):
            n = x = gated_residual(attended, x, slots[2], gate_bias=table[2])
        else:
            x, n = modulated_layernorm(
                attended,
                residual=x,
                gate=slots[2],
                gate_bias=table[2],
                weight=as_operand(norm2.weight, x),
                bias=as_operand(norm2.bias, x),
                eps=norm2.eps,
                quant=query_scheme(cross_attention, self._processor_class, is_self_attention=False),
            )
        attended = gathered(cross_attention(n, encoder_hidden_states, None, None)).to(x.dtype)

        quant = feed_forward.accepted_scheme() if is_fusable(feed_forward, FeedForward) else None
        x, n = modulated_layernorm(
            attended, residual=x, eps=norm3.eps, quant=quant, **modulation(3, 4)
        )
        del attended  # The feed-forward layer is the block's peak of memory.
        y = gathered(feed_forward(n)).to(x.dtype)
        return gated_residual(y, x, slots[5], gate_bias=table[5])


def _are_fusable(norm1: Any, norm2: Any, norm3: Any) -> bool:
    """Whether the fused kernels do everything that calling these norm modules would."""
    modulated = all(is_fusable(n, FP32LayerNorm) and n.weight is None for n in (norm1, norm3))
    return modulated and is_fusable(norm2, (FP32LayerNorm, nn.Identity))
