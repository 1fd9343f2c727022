"""diffusers' Wan block on the fused norms.

A block's class is swapped for a subclass with another `forward`, which leaves its parameters, its
hooks, `deepcopy` and checkpoints as they were. No fusion reaches into the next block: that would
save 2 of a block's 38 bytes per element, and hide the hidden states from whatever runs in between.
"""

import copy
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from diffusers.hooks._helpers import TransformerBlockRegistry
from diffusers.models.normalization import FP32LayerNorm
from diffusers.models.transformers.transformer_wan import WanTransformerBlock as StockBlock
from torch import Tensor, nn

from spotweld.norm import gated_residual, modulated_layernorm


class WanTransformerBlock(StockBlock):  # type: ignore[misc]
    """Named as the stock class is, because diffusers finds blocks to compile or offload by name."""

    def forward(
        self, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
    ) -> Tensor:
        if not _has_stock_norms(self):
            if not torch.compiler.is_compiling():
                warnings.warn(_UNFUSED_WARNING, stacklevel=1)
            stock: Tensor = super().forward(hidden_states, encoder_hidden_states, temb, rotary_emb)
            return stock

        x = hidden_states
        # Each modulation is a slot of temb plus the same slot of the table, summed in the kernel.
        # temb is [B, S, 6, H] with a timestep for each token, and otherwise [B, 6, H].
        slots = _readable(temb if temb.ndim == 4 else temb.unsqueeze(1), x).unbind(2)
        table = _readable(self.scale_shift_table[0], x).unbind(0)

        def modulation(shift: int, scale: int) -> dict[str, Any]:
            return {
                "shift": slots[shift],
                "shift_bias": table[shift],
                "scale": slots[scale],
                "scale_bias": table[scale],
            }

        _, n = modulated_layernorm(x, eps=self.norm1.eps, **modulation(0, 1))
        attended = self.attn1(n, None, None, rotary_emb).to(x.dtype)

        if isinstance(self.norm2, nn.Identity):
            n = x = gated_residual(attended, x, slots[2], gate_bias=table[2])
        else:
            x, n = modulated_layernorm(
                attended,
                residual=x,
                gate=slots[2],
                gate_bias=table[2],
                weight=_readable(self.norm2.weight, x),
                bias=_readable(self.norm2.bias, x),
                eps=self.norm2.eps,
            )
        attended = self.attn2(n, encoder_hidden_states, None, None).to(x.dtype)

        x, n = modulated_layernorm(attended, residual=x, eps=self.norm3.eps, **modulation(3, 4))
        del attended  # The feed-forward layer is the block's peak of memory.
        return gated_residual(self.ffn(n).to(x.dtype), x, slots[5], gate_bias=table[5])


_UNFUSED_WARNING = (
    "spotweld: a Wan block's norm was replaced, hooked or wrapped, as sequential CPU offload does. "
    "The fused norms would bypass that, so the block runs diffusers' own code."
)

# diffusers' caches look blocks up by their exact class.
TransformerBlockRegistry.register(
    WanTransformerBlock, copy.copy(TransformerBlockRegistry.get(StockBlock))
)


def _readable(tensor: Tensor | None, x: Tensor) -> Any:
    """`tensor` in a dtype that the kernels take beside `x`."""
    return tensor if tensor is None or tensor.dtype in (x.dtype, torch.float32) else tensor.float()


def _is_wrapped(module: nn.Module) -> bool:
    """Whether the instance has a `forward` of its own. Removing a wrapper leaves the class's."""
    forward = module.__dict__.get("forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def _has_stock_norms(block: Any) -> bool:
    """Whether the kernels do all that calling the block's norm modules would."""
    for norm in (block.norm1, block.norm2, block.norm3):
        if norm._forward_hooks or norm._forward_pre_hooks or _is_wrapped(norm):
            return False
    plain = all(type(n) is FP32LayerNorm and n.weight is None for n in (block.norm1, block.norm3))
    return plain and type(block.norm2) in (FP32LayerNorm, nn.Identity)


def fuse_blocks(modules: Iterable[nn.Module]) -> int:
    """Switches the Wan blocks among `modules` to the fused norms, and counts all that use them."""
    blocks = [module for module in modules if type(module) in (StockBlock, WanTransformerBlock)]
    stock = [block for block in blocks if type(block) is StockBlock]
    if any(_is_wrapped(block) for block in stock):
        raise ValueError(
            "accelerate: a Wan block's forward must be its class's, got a wrapper that would go on "
            "calling the stock code. Call accelerate before enabling offloading or caching."
        )
    for block in stock:
        block.__dict__.pop("forward", None)
        block.__class__ = WanTransformerBlock
    return len(blocks)
