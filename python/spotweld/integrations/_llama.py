"""transformers' Llama, Mistral, Qwen2 and Qwen3 blocks, which differ in a few lines.

A block is eight launches besides its attention: norm, QKV, RoPE, output projection, add and norm,
gate and up, activation, and the down projection with its add. FP8 adds one, to quantize what the
attention gives. No fusion reaches into the next block, so hidden states are where they always were.

The host sets the pace of eager decoding, so submodules are read from `_modules`. That is many
times as fast as `nn.Module.__getattr__`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations import sdpa_attention
from transformers.models.llama import modeling_llama
from transformers.models.mistral import modeling_mistral
from transformers.models.qwen2 import modeling_qwen2
from transformers.models.qwen3 import modeling_qwen3

from spotweld._core.dispatch import is_distributed
from spotweld.activation import geglu, swiglu
from spotweld.integrations._activations import FUSABLE, fusable_name
from spotweld.integrations._entries import Entry
from spotweld.integrations._families import Family
from spotweld.integrations._known import known_function
from spotweld.integrations._linears import (
    GELU_FORMS,
    Activations,
    MergedReader,
    input_scheme,
    project,
    project_merged,
    shared_input,
)
from spotweld.integrations._modules import is_direct
from spotweld.integrations._norms import add_and_normalize, normalize
from spotweld.integrations._replacing import derive, stock_parameters
from spotweld.integrations._speed import is_on_hopper
from spotweld.nn._distributed import from_local_columns, local, local_columns
from spotweld.nn._norms import RowNorm, as_operand
from spotweld.norm import add_rmsnorm, rmsnorm
from spotweld.rope import apply_rotary_pos_emb, qk_norm_rope

_SDPA = known_function(sdpa_attention, "sdpa_attention_forward")
_UNUSED_BY_SDPA = ("position_ids", "use_cache", "output_hidden_states")


class _Norm(RowNorm):
    weight: Tensor
    variance_epsilon: float
    _norm, _add_norm = staticmethod(rmsnorm), staticmethod(add_rmsnorm)

    def _arguments(self, x: Tensor) -> tuple[Any, ...]:
        return as_operand(self.weight, x), self.variance_epsilon


class _MLP(MergedReader):
    _modules: dict[str, Any]
    act_fn: nn.Module
    gate_proj: nn.Module
    up_proj: nn.Module

    def readers(self) -> Sequence[Any]:
        return self._modules["gate_proj"], self._modules["up_proj"]

    def forward(self, x: Activations) -> Any:
        return project(self.down_proj, self.activate(*self.expand(x)))

    def expand(self, x: Activations) -> tuple[Tensor, str | None]:
        """Gate and up side by side with their activation's name, or else their product."""
        name = fusable_name(self._modules["act_fn"])
        if name is not None and (both := project_merged(self.readers(), x)) is not None:
            return both, name
        x = shared_input(self.readers(), x)
        return self.act_fn(self.gate_proj(x)) * self.up_proj(x), None

    def activate(self, x: Tensor, name: str | None) -> Any:
        if name is None:
            return x
        quant: Any = input_scheme(self._modules["down_proj"])
        if name == "silu":
            return swiglu(x, quant=quant)
        return geglu(x, approximate=GELU_FORMS[name], quant=quant)


class _Attention(MergedReader):
    _stock_module: Any
    config: Any
    head_dim: int
    layer_idx: int
    num_key_value_groups: int
    scaling: float
    attention_dropout: float
    _modules: dict[str, Any]

    def readers(self) -> Sequence[Any]:
        modules = self._modules
        return modules["q_proj"], modules["k_proj"], modules["v_proj"]

    def forward(
        self,
        hidden_states: Activations,
        position_embeddings: Any = None,
        attention_mask: Any = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        (q, k, v), projected = self._project(hidden_states)
        (cos, sin), half = position_embeddings, self.head_dim // 2
        q, k = self._rotate(q, k, as_operand(cos[..., :half], q), as_operand(sin[..., :half], q))
        tokens = q.shape[:2]
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if past_key_values is not None:
            # The release that renamed the argument also began to hand the cache the other keywords.
            extra = {"kwargs": kwargs} if stock_parameters(type(self))[3] == "cache" else {}
            k, v = past_key_values.update(k, v, self.layer_idx, **extra)
        attended, weights = self._attend(q, k, v, attention_mask, kwargs)
        attended = from_local_columns(attended.reshape(*tokens, -1), projected)
        return project(self._modules["o_proj"], attended), weights

    def report_entry(self) -> Entry:
        name = self.config._attn_implementation
        if name == "sdpa" and self._stock_module.ALL_ATTENTION_FUNCTIONS[name] is not _SDPA:
            reason = "Its sdpa function is not one that Spotweld knows, so it decodes with that too"
            return Entry("partly fused", reason)
        return Entry("fused")

    def _project(self, x: Activations) -> tuple[Sequence[Tensor], Tensor | None]:
        """This rank's queries, keys and values, `[B, S, heads, D]`, and `v_proj`'s own output."""
        layers = self.readers()
        together = project_merged(layers, x)
        if together is None:
            x = shared_input(layers, x)
            outputs = [layer(x) for layer in layers]
            q, k, v = (local_columns(y).unflatten(-1, (-1, self.head_dim)) for y in outputs)
            self._require_paired_heads(q.shape[-2], k.shape[-2])
            return (q, k, v), outputs[2]
        heads = [layer._parameters["weight"].shape[0] // self.head_dim for layer in layers]
        together = together.view(*together.shape[:-1], -1, self.head_dim)
        return together.split_with_sizes(heads, -2), None

    def _require_paired_heads(self, queries: int, keys: int) -> None:
        """Attention would spread one rank's queries over the keys of all the ranks."""
        if keys in (1, queries // self.num_key_value_groups):
            return
        if is_distributed(getattr(self.readers()[0], "weight", None)):
            raise ValueError(
                "accelerate: k_proj and v_proj must be sharded as q_proj is, got "
                f"{queries} query heads and {keys} key heads on this rank"
            )

    def _rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return apply_rotary_pos_emb(q, k, cos, sin)

    def _window(self) -> dict[str, Any]:
        return {}

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        """The attention that the model is configured with."""
        modeling = self._stock_module
        attend = modeling.ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, modeling.eager_attention_forward
        )
        dropout = self.attention_dropout if self.training else 0.0
        if attend is _SDPA and q.shape[2] == 1 and _is_shared_by_heads(mask) and _is_plain(options):
            return _decode(q, k, v, mask, dropout_p=dropout, scale=self.scaling), None
        result: tuple[Tensor, Tensor | None] = attend(
            self, q, k, v, mask, dropout=dropout, scaling=self.scaling, **self._window(), **options
        )
        return result


def _decode(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **options: Any) -> Tensor:
    """Masked attention of one token, for which transformers copies the cache for each query head.

    On Hopper PyTorch has cuDNN, which takes groups of heads with a mask. Elsewhere a group's heads
    become the queries of one head.
    """
    if is_on_hopper(q):
        return functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)
    grouped = q.reshape(q.shape[0], k.shape[1], -1, q.shape[3])
    return functional.scaled_dot_product_attention(grouped, k, v, mask, **options)


def _is_shared_by_heads(mask: Any) -> bool:
    return mask is not None and mask.dim() == 4 and mask.shape[1] == 1


def _is_plain(options: dict[str, Any]) -> bool:
    """Whether none of them asks anything of the attention, as a bias or a paged cache does."""
    for name, value in options.items():
        if name not in _UNUSED_BY_SDPA and value is not None and value is not False:
            return False
    return True


class _MistralAttention(_Attention):
    def _window(self) -> dict[str, Any]:
        return {"sliding_window": getattr(self.config, "sliding_window", None)}


class _Qwen2Attention(_Attention):
    def _window(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window}


class _Qwen3Attention(_Qwen2Attention):
    def _rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        q_norm, k_norm = self._modules["q_norm"], self._modules["k_norm"]
        if is_direct(q_norm, _Norm) and is_direct(k_norm, _Norm):
            (q_weight, eps), (k_weight, k_eps) = q_norm._arguments(q), k_norm._arguments(k)
            if eps == k_eps:
                return qk_norm_rope(q, k, q_weight, k_weight, cos, sin, eps=eps)
        return apply_rotary_pos_emb(local(q_norm(q)), local(k_norm(k)), cos, sin)


class _Block(nn.Module):
    _modules: dict[str, Any]

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = False,
        position_embeddings: Any = None,
        **kwargs: Any,
    ) -> Any:
        modules = self._modules
        attention, mlp = modules["self_attn"], modules["mlp"]
        attended = attention(
            hidden_states=normalize(modules["input_layernorm"], hidden_states, attention),
            attention_mask=attention_mask,
            position_ids=position_ids,
            use_cache=use_cache,
            position_embeddings=position_embeddings,
            **{stock_parameters(type(self))[3]: past_key_values},
            **kwargs,
        )[0]
        x, n = add_and_normalize(modules["post_attention_layernorm"], attended, hidden_states, mlp)
        del attended  # The feed-forward layer is the peak of memory, so each step frees its input.
        if not is_direct(mlp, _MLP):
            return x + mlp(n)
        n, activation = mlp.expand(n)
        n = mlp.activate(n, activation)
        return project(mlp._modules["down_proj"], n, residual=x)


def _merge_projections(block: _Block) -> None:
    for module in block.children():
        if isinstance(module, MergedReader):
            module.merge_readers()


def _family(name: str, modeling: Any, attention: type) -> Family:
    def derived(**mixins: type) -> dict[type, type]:
        """A patch may have put anything in a class's place."""
        return {
            stock: derive(name + part, mixin, stock, modeling, globals())
            for part, mixin in mixins.items()
            if isinstance(stock := getattr(modeling, name + part), type)
        }

    return Family(
        name,
        blocks=derived(DecoderLayer=_Block),
        parts=derived(RMSNorm=_Norm, MLP=_MLP, Attention=attention),
        linears=(
            *(f"self_attn.{part}_proj" for part in "qkvo"),
            *(f"mlp.{part}_proj" for part in ("gate", "up", "down")),
        ),
        absorbed=tuple(FUSABLE),
        ends=("norm", "lm_head"),
        finish=_merge_projections,
    )


FAMILIES = (
    _family("Llama", modeling_llama, _Attention),
    _family("Mistral", modeling_mistral, _MistralAttention),
    _family("Qwen2", modeling_qwen2, _Qwen2Attention),
    _family("Qwen3", modeling_qwen3, _Qwen3Attention),
)
