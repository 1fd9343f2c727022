"""What a model family declares: where its norms, projections, RoPE and attention are.

A spec names classes by strings, so declaring a family imports neither transformers nor diffusers.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True, kw_only=True, eq=False)
class Spec:
    """The fields that every family has."""

    name: str
    """The family's name in logs and errors."""
    modeling: str
    """The Python module that defines the family's classes."""
    block: str
    """The class of the repeated block."""

    @property
    def library(self) -> str:
        return self.modeling.partition(".")[0]


@dataclass(frozen=True)
class AttentionSpec:
    """A decoder's self-attention: project, normalize Q and K, rotate, cache, attend, project.

    The module must have `config`, `layer_idx`, `head_dim`, `scaling` and `is_causal`. The defaults
    are Llama's.
    """

    class_name: str
    _: KW_ONLY
    name: str = "self_attn"
    """The module's name in the block."""
    qkv: tuple[str, str, str] | tuple[str] = ("q_proj", "k_proj", "v_proj")
    """The three projections, or one whose output is cut into parts of the module's `split_size`."""
    out: str = "o_proj"
    qk_norm: tuple[str, str] | None = None
    """The RMSNorms of each query head and each key head, which run before RoPE."""
    rope: bool = True
    """Whether `position_embeddings` rotates whole heads, pairing their two halves."""
    grouped_query: bool = True
    """Whether query heads may share a KV head, as the module's `num_key_value_groups` says."""
    window: Callable[[Any], int | None] | None = None
    """Gives the module's `sliding_window`, if the stock code passes one to its attention."""
    dropout: Callable[[Any], float] = lambda attention: attention.attention_dropout
    """Gives the probability of dropping an attention weight in training mode."""
    out_dropout: str | None = None
    """The `nn.Dropout` after the output projection."""
    input_by_keyword: bool = True
    """Whether the stock block passes `hidden_states` by keyword, which hooks can tell."""
    needs_stock: Callable[[Any, Any, dict[str, Any]], bool] | None = None
    """Picks the calls that run the stock `forward`, given the module, the cache and the keywords.

    The input may then be quantized, so the stock code must hand it only to the projections.
    """
    unused: tuple[str, ...] = ()
    """The parameters of the stock `forward` that have no effect on the remaining calls."""


@dataclass(frozen=True)
class MLPSpec:
    """`down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` if there is no gate.

    The defaults are Llama's.
    """

    class_name: str
    _: KW_ONLY
    gate: str | None = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    activation: str = "act_fn"
    dropout: str | None = None
    """The `nn.Dropout` after the down projection."""


@dataclass(frozen=True, kw_only=True, eq=False)
class DecoderSpec(Spec):
    """A pre-norm decoder of transformers: `x += attention(norm(x))`, then `x += mlp(norm(x))`.

    The defaults are Llama's.
    """

    norm: str | type[nn.LayerNorm]
    """The family's RMSNorm class, which has `weight` and `variance_epsilon`, or `nn.LayerNorm`."""
    attention: AttentionSpec
    mlp: MLPSpec
    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    final_norm: str = "norm"
    """The name of the norm after the last block."""
    conv1d: bool = False
    """Whether the linear layers are transformers' `Conv1D`, whose weight is `[in, out]`."""
    norm_outliers: bool = False
    """Whether the norms give a few huge values, so that FP8 must quantize them in groups."""
    cross_attention: tuple[str, ...] = ()
    """The paths of the linear layers in the block's optional cross-attention.

    A call with `encoder_hidden_states` runs the stock block on the fused submodules.
    """


@dataclass(frozen=True, kw_only=True, eq=False)
class DiTSpec(Spec):
    """A diffusers DiT whose block has self-attention, cross-attention and a feed-forward layer.

    The timestep gives a shift, a scale and a gate for the self-attention, and then three more for
    the feed-forward layer. The projections have diffusers' usual names, such as `to_q`.
    """

    model: str
    """The class of the whole denoiser, which errors name."""
    attention: str
    """The class of both attention modules."""
    processor: str
    """The class of their default attention processor."""
    embedding: str
    """The class of the module that embeds the timestep and the text."""
    embedding_name: str
    """That module's name in the model."""
    sublayers: tuple[str, str, str]
    """The names of the block's self-attention, cross-attention and feed-forward layer."""
    norms: tuple[str, str, str]
    """The names of the norms before those three."""
    modulation_table: str
    """The name of the block's parameter that is added to the timestep's six vectors."""
    text_tokens: int
    """How many tokens at the end of an image-to-video model's context are text."""
