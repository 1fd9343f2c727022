"""diffusers' Wan block.

No fusion reaches into the next block: that would save 2 of a block's 38 bytes per element, and hide
the hidden states from whatever runs in between.
"""

import copy
import warnings
from typing import Any

import torch
from diffusers.hooks._helpers import TransformerBlockRegistry
from diffusers.models import activations, attention
from diffusers.models.normalization import FP32LayerNorm
from diffusers.models.transformers import transformer_wan as stock
from torch import Tensor, nn

from spotweld._core.scheme import Scheme
from spotweld.integrations._entries import Entry
from spotweld.integrations._families import Family
from spotweld.integrations._known import objection_to
from spotweld.integrations._linears import Activations, input_scheme, project
from spotweld.integrations._modules import is_direct, is_idle
from spotweld.integrations._norms import RMSNorm
from spotweld.integrations._replacing import replaces
from spotweld.integrations._wan_attention import WanAttnProcessor, query_scheme
from spotweld.nn._distributed import gathered
from spotweld.nn._hooks import is_observed
from spotweld.nn._libraries import require_fusable
from spotweld.nn._norms import as_operand
from spotweld.norm import gated_residual, modulated_layernorm

_STOCK_PROCESSOR: Any = stock.WanAttnProcessor


@replaces(attention.FeedForward)
class FeedForward(attention.FeedForward):  # type: ignore[misc]
    def forward(self, hidden_states: Activations, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not self._is_stock():
            return super().forward(hidden_states, *args, **kwargs)
        up, _, down = self.net
        activation = "gelu_tanh" if up.approximate == "tanh" else "gelu"
        return down(
            project(up.proj, hidden_states, activation=activation, quant=input_scheme(down))
        )

    def offered_scheme(self) -> Scheme | None:
        return input_scheme(self.net[0].proj) if self._is_stock() else None

    def _is_stock(self) -> bool:
        net = self.net
        if len(net) != 3 or type(net[0]) is not activations.GELU:
            return False
        return is_direct(net[0], nn.Module) and is_idle(net[1])


class WanAttention(stock.WanAttention):  # type: ignore[misc]
    """The stock module, whose work is done by its processor."""

    def fuse_projections(self) -> None:
        require_fusable(self)
        super().fuse_projections()

    def report_entry(self) -> Entry:
        kind = type(self.processor)
        if kind is not WanAttnProcessor:
            reason = objection_to(kind, "__call__") if kind is _STOCK_PROCESSOR else None
            return Entry("left alone", reason or f"Its processor is {kind.__name__}", warns=True)
        if (reason := objection_to(kind, "__call__")) is not None:
            return Entry("left alone", reason, warns=True)
        return Entry("fused", self.processor.describe_attention(self))


@replaces(stock.WanTimeTextImageEmbedding)
class WanTimeTextImageEmbedding(stock.WanTimeTextImageEmbedding):  # type: ignore[misc]
    """Embeds each distinct timestep once. Wan 2.2 5B has one for each token, of at most two values.

    If all are alike, the blocks' norms then read one row of modulation and not one for each token.
    """

    def forward(
        self,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_image: Tensor | None = None,
        timestep_seq_len: int | None = None,
    ) -> Any:
        context = (encoder_hidden_states, encoder_hidden_states_image)
        if timestep_seq_len is None or not self._can_look_at(timestep):
            return super().forward(timestep, *context, timestep_seq_len)
        distinct, places = timestep.view(-1, timestep_seq_len).unique(return_inverse=True)
        temb, modulation, *embedded = super().forward(distinct, *context)
        if len(distinct) == 1:
            return temb.expand(*places.shape, -1), modulation.expand(*places.shape, -1), *embedded
        return temb[places], modulation[places], *embedded

    def _can_look_at(self, timestep: Tensor) -> bool:
        """Finding the distinct ones waits for the GPU, which a graph cannot."""
        if torch.compiler.is_compiling() or type(timestep) is not Tensor or timestep.is_meta:
            return False
        if timestep.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        return not any(is_observed(module) for module in self.modules() if module is not self)


@replaces(stock.WanTransformerBlock)
class WanTransformerBlock(stock.WanTransformerBlock):  # type: ignore[misc]
    """Named as the stock class is, because diffusers finds blocks to compile or offload by name."""

    def forward(
        self, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
    ) -> Any:
        if not _has_stock_norms(self):
            if not torch.compiler.is_compiling():
                warnings.warn(_UNFUSED_WARNING, stacklevel=1)
            return super().forward(hidden_states, encoder_hidden_states, temb, rotary_emb)

        x = hidden_states
        # Each modulation is a slot of temb plus the same slot of the table, summed in the kernel.
        # temb is [B, S, 6, H] with a timestep for each token, and otherwise [B, 6, H].
        slots = as_operand(temb if temb.ndim == 4 else temb.unsqueeze(1), x).unbind(2)
        table = as_operand(self.scale_shift_table[0], x).unbind(0)

        def modulation(shift: int, scale: int) -> dict[str, Any]:
            return {
                "shift": slots[shift],
                "shift_bias": table[shift],
                "scale": slots[scale],
                "scale_bias": table[scale],
            }

        n: Activations
        quant: Any = query_scheme(self.attn1, attends_to_itself=True)
        x, n = modulated_layernorm(
            x, eps=self.norm1.eps, quant=quant, out=(x, None), **modulation(0, 1)
        )
        attended = gathered(self.attn1(n, None, None, rotary_emb)).to(x.dtype)

        if isinstance(self.norm2, nn.Identity):
            n = x = gated_residual(attended, x, slots[2], gate_bias=table[2])
        else:
            quant = query_scheme(self.attn2, attends_to_itself=False)
            x, n = modulated_layernorm(
                attended,
                residual=x,
                gate=slots[2],
                gate_bias=table[2],
                weight=as_operand(self.norm2.weight, x),
                bias=as_operand(self.norm2.bias, x),
                eps=self.norm2.eps,
                quant=quant,
            )
        attended = gathered(self.attn2(n, encoder_hidden_states, None, None)).to(x.dtype)

        quant = self.ffn.offered_scheme() if is_direct(self.ffn, FeedForward) else None
        x, n = modulated_layernorm(
            attended, residual=x, eps=self.norm3.eps, quant=quant, **modulation(3, 4)
        )
        del attended  # The feed-forward layer is the block's peak of memory.
        return gated_residual(gathered(self.ffn(n)).to(x.dtype), x, slots[5], gate_bias=table[5])


_UNFUSED_WARNING = (
    "spotweld: a Wan block's norm was replaced, patched, hooked or wrapped, as sequential CPU "
    "offload does. The fused norms would bypass that, so the block runs diffusers' own code."
)

# diffusers' caches look blocks up by their exact class.
TransformerBlockRegistry.register(
    WanTransformerBlock, copy.copy(TransformerBlockRegistry.get(stock.WanTransformerBlock))
)


def _has_stock_norms(block: Any) -> bool:
    """Whether the kernels do all that calling the block's norm modules would."""
    plain = all(
        is_direct(n, FP32LayerNorm) and n.weight is None for n in (block.norm1, block.norm3)
    )
    return plain and is_direct(block.norm2, (FP32LayerNorm, nn.Identity))


def _adapt_attentions(block: Any) -> None:
    for module in block.children():
        kind = type(getattr(module, "processor", None))
        if kind is _STOCK_PROCESSOR and objection_to(kind, "__call__") is None:
            module.processor = copy.copy(module.processor)  # It may serve other models too.
            module.processor.__class__ = WanAttnProcessor


_refuse_to_fuse = require_fusable
"""Its name in a pickle of format version 1."""

_PROJECTIONS = ("to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "add_v_proj")
_FUSED_PROJECTIONS = ("to_qkv", "to_kv", "to_added_kv")

FAMILIES = (
    Family(
        "Wan",
        blocks={stock.WanTransformerBlock: WanTransformerBlock},
        parts={
            nn.RMSNorm: RMSNorm,
            attention.FeedForward: FeedForward,
            stock.WanAttention: WanAttention,
            stock.WanTimeTextImageEmbedding: WanTimeTextImageEmbedding,
        },
        linears=(
            *(f"attn{i}.{name}" for i in (1, 2) for name in _PROJECTIONS + _FUSED_PROJECTIONS),
            *("ffn.net.0.proj", "ffn.net.2"),
        ),
        absorbed=(FP32LayerNorm, activations.GELU),
        ends=("condition_embedder",),
        finish=_adapt_attentions,
    ),
)
