"""transformers' GPT-2 block."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import pytorch_utils
from transformers.models.gpt2 import modeling_gpt2

from spotweld._core.scheme import FP8_GROUP
from spotweld.integrations._activations import FUSABLE, fusable_name
from spotweld.integrations._families import Family
from spotweld.integrations._linears import (
    GELU_FORMS,
    Activations,
    PlainLinear,
    Reader,
    input_scheme,
    project,
)
from spotweld.integrations._modules import is_direct, is_idle
from spotweld.integrations._norms import LayerNorm, add_and_normalize, normalize
from spotweld.integrations._replacing import replaces, stock_parameters
from spotweld.nn import QuantizedLinear


@replaces(pytorch_utils.Conv1D)
class Conv1D(PlainLinear, pytorch_utils.Conv1D):  # type: ignore[misc]
    """Its weight is `[in, out]`, and lies in memory as the transpose that the kernels stream."""

    def matrix(self) -> Tensor:
        return self.weight.t()

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """safetensors takes only contiguous tensors."""
        super()._save_to_state_dict(state, prefix, keep_vars)
        if not keep_vars:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].contiguous()


class GPT2Attention(Reader, modeling_gpt2.GPT2Attention):  # type: ignore[misc]
    """The stock code, which hands its input to one linear layer whatever that input is."""

    def readers(self) -> Sequence[Any]:
        return (self.q_attn if self.is_cross_attention else self.c_attn,)


@replaces(modeling_gpt2.GPT2MLP)
class GPT2MLP(Reader, modeling_gpt2.GPT2MLP):  # type: ignore[misc]
    act: nn.Module
    c_fc: nn.Module
    c_proj: nn.Module
    dropout: nn.Module

    def readers(self) -> Sequence[Any]:
        return (self.c_fc,)

    def forward(self, hidden_states: Activations, *, residual: Tensor | None = None) -> Any:
        if (name := fusable_name(self.act)) in GELU_FORMS:
            quant = input_scheme(self.c_proj)
            hidden = project(self.c_fc, hidden_states, activation=name, quant=quant)
        else:
            hidden = self.act(self.c_fc(hidden_states))
        if is_idle(self.dropout):
            return project(self.c_proj, hidden, residual=residual)
        y = self.dropout(self.c_proj(hidden))
        return y if residual is None else residual + y


@replaces(modeling_gpt2.GPT2Block)
class GPT2Block(modeling_gpt2.GPT2Block):  # type: ignore[misc]
    def forward(
        self,
        hidden_states: Tensor,
        past_key_values: Any = None,
        attention_mask: Any = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Any = None,
        use_cache: bool | None = False,
        **kwargs: Any,
    ) -> Any:
        cache_keyword = stock_parameters(GPT2Block)[1]
        options = {cache_keyword: past_key_values, "attention_mask": attention_mask}
        if encoder_hidden_states is not None:  # The stock block, on the accelerated modules.
            options |= {"encoder_attention_mask": encoder_attention_mask, "use_cache": use_cache}
            return super().forward(
                hidden_states, encoder_hidden_states=encoder_hidden_states, **options, **kwargs
            )
        attention, mlp = self.attn, self.mlp
        attended = attention(
            normalize(self.ln_1, hidden_states, attention), use_cache=use_cache, **options, **kwargs
        )[0]
        x, n = add_and_normalize(self.ln_2, attended, hidden_states, mlp)
        del attended  # The feed-forward layer is the block's peak of memory.
        return mlp.forward(n, residual=x) if is_direct(mlp, GPT2MLP) else x + mlp(n)


def _adapt_linears(block: GPT2Block) -> None:
    for name, layer in block.named_modules():
        if isinstance(layer, Conv1D) and type(layer.weight) is nn.Parameter:
            layer.weight.data = layer.weight.data.t().contiguous().t()
        elif isinstance(layer, QuantizedLinear) and "c_proj" not in name:
            # GPT-2's norms give a few huge values, and a group keeps its largest one exact.
            layer.input_scheme = FP8_GROUP


FAMILIES = (
    Family(
        "GPT-2",
        blocks={modeling_gpt2.GPT2Block: GPT2Block},
        parts={
            nn.LayerNorm: LayerNorm,
            pytorch_utils.Conv1D: Conv1D,
            modeling_gpt2.GPT2Attention: GPT2Attention,
            modeling_gpt2.GPT2MLP: GPT2MLP,
        },
        linears=(
            *("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"),
            *("crossattention.q_attn", "crossattention.c_attn", "crossattention.c_proj"),
        ),
        absorbed=tuple(kind for kind, name in FUSABLE.items() if name in GELU_FORMS),
        ends=("ln_f", "lm_head"),
        finish=_adapt_linears,
    ),
)
