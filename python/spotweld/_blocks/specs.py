"""What a model family declares: where its norms, projections, RoPE and attention are.

A spec names classes by strings, so declaring a family imports neither transformers nor diffusers.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from operator import attrgetter
from types import NoneType
from typing import Any, Literal, get_args

from torch import Tensor, nn

Layout = Literal["tokens first", "heads first", "flat"]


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
    """Declares a decoder's self-attention: project, normalize Q and K, rotate, attend, project.

    The module must have `config`, `layer_idx`, `head_dim`, `scaling` and `is_causal`. The defaults
    are Llama's. A field that is a function is called with the module, unless it says otherwise.

    Attributes:
        class_name: The module's class.
        name: The module's name in the block.
        qkv: The names of the three projections, or of one that gives Q, K and V side by side.
        out: The name of the output projection.
        qk_norm: The names of the RMSNorms of the queries and the keys, which run before RoPE.
        qk_norm_layout: What those norms are given. "tokens first" is `[B, S, heads, D]`, and "heads
            first" is `[B, heads, S, D]`. "flat" is `[B, S, heads * D]`, which normalizes all heads
            together.
        rope: Whether `position_embeddings` rotates Q and K, or a function that says so for a layer.
            Each table must repeat its first half. Tables narrower than a head rotate its start.
        interleaved: Whether RoPE pairs neighbouring columns, and not the two halves.
        query_scale: Takes the config and `position_ids`, and gives a factor for each position's
            queries, in the shape of `position_ids`.
        grouped_query: Whether query heads may share a KV head, as `num_key_value_groups` says.
        window: Gives the layer's `sliding_window`, or None if it has none.
        softcap: Gives the soft cap of the attention scores, or None if there is none.
        dropout: Gives the probability of dropping an attention weight in training mode.
        out_dropout: The name of an `nn.Dropout` after the output projection.
        input_by_keyword: Whether the block passes `hidden_states` by keyword, which hooks can tell.
        needs_stock: Picks the calls that run the class's own `forward`, given the module, the cache
            and the keywords. The input may then be quantized, so that code must hand it only to the
            projections.
        unused: The parameters of `forward` that have no effect on the remaining calls.
    """

    class_name: str
    _: KW_ONLY
    name: str = "self_attn"
    qkv: tuple[str, str, str] | tuple[str] = ("q_proj", "k_proj", "v_proj")
    out: str = "o_proj"
    qk_norm: tuple[str, str] | None = None
    qk_norm_layout: Layout = "tokens first"
    rope: bool | Callable[[Any], bool] = True
    interleaved: bool = False
    query_scale: Callable[[Any, Tensor], Tensor] | None = None
    grouped_query: bool = True
    window: Callable[[Any], int | None] | None = None
    softcap: Callable[[Any], float | None] | None = None
    dropout: Callable[[Any], float] = attrgetter("attention_dropout")
    out_dropout: str | None = None
    input_by_keyword: bool = True
    needs_stock: Callable[[Any, Any, dict[str, Any]], bool] | None = None
    unused: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.qk_norm_layout not in get_args(Layout):
            raise ValueError(
                f"AttentionSpec: qk_norm_layout must be one of {get_args(Layout)}, "
                f"got {self.qk_norm_layout!r}"
            )


@dataclass(frozen=True)
class MLPSpec:
    """Declares `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` with no gate.

    The defaults are Llama's.

    Attributes:
        class_name: The module's class.
        name: The module's name in the block.
        gate, up, down: The names of the projections.
        gate_up: The name of one projection that stands for both `gate` and `up`, in that order.
        activation: The name of the activation module.
        dropout: The name of an `nn.Dropout` after the down projection.
    """

    class_name: str
    _: KW_ONLY
    name: str = "mlp"
    gate: str | None = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    gate_up: str | None = None
    activation: str = "act_fn"
    dropout: str | None = None


@dataclass(frozen=True)
class RotarySpec:
    """Declares the module that gives the blocks their `position_embeddings`.

    The module must have `config`, `rope_type`, `inv_freq` and `attention_scaling`, as Llama's does,
    or one of each for every `layer_type`, as Gemma 3's does.

    Attributes:
        class_name: The module's class.
        name: The module's name in the model.
        float32: Whether the tables are float32, whatever the model's dtype.
        multimodal: Whether each token has three positions, as in Qwen-VL.
    """

    class_name: str
    _: KW_ONLY
    name: str = "rotary_emb"
    float32: bool = False
    multimodal: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class DecoderSpec(Spec):
    """Declares a family of decoders in the style of transformers. The defaults are Llama's.

    A block takes the step below with its attention, and then with its MLP. Whatever the family does
    not declare is left out.

        x = x + multiplier * dropout(post_norm(sublayer(norm(x))))

    Attributes:
        name: The family's name in logs and errors.
        modeling: The name of the Python module that has the family's classes, along with
            `ALL_ATTENTION_FUNCTIONS` and `eager_attention_forward`.
        block: The class of the repeated block.
        norm: The name of the family's RMSNorm class, or else `nn.RMSNorm` or `nn.LayerNorm` itself.
        attention, mlp: The two sublayers.
        rotary: The module that makes RoPE's tables. If it is not declared, it keeps its own code.
        norm_eps: The attribute in which the family's RMSNorm keeps its epsilon.
        weight_offset: What that norm adds to its `weight`. Gemma's adds 1.
        attention_norm, mlp_norm: The names of the norms before the two sublayers, or None.
        post_norms: The names of the norms after the two sublayers.
        residual_dropouts: The names of the block's `nn.Dropout`s after the two sublayers.
        residual_multiplier: Takes the block, and gives the factor of each sublayer's output.
        final_norm: The name of the norm after the last block.
        conv1d: Whether the linear layers are transformers' `Conv1D`, whose weight is `[in, out]`.
        norm_outliers: Whether the norms give a few huge values, so that FP8 must quantize them in
            groups.
        cross_attention: The paths of the linear layers in the block's optional cross-attention. A
            call with `encoder_hidden_states` runs the block's own code on the fused submodules.
    """

    norm: str | type[nn.RMSNorm] | type[nn.LayerNorm]
    attention: AttentionSpec
    mlp: MLPSpec
    rotary: RotarySpec | None = None
    norm_eps: str = "variance_epsilon"
    weight_offset: float = 0.0
    attention_norm: str | None = "input_layernorm"
    mlp_norm: str | None = "post_attention_layernorm"
    post_norms: tuple[str, str] | None = None
    residual_dropouts: tuple[str, str] | None = None
    residual_multiplier: Callable[[Any], float] | None = None
    final_norm: str = "norm"
    conv1d: bool = False
    norm_outliers: bool = False
    cross_attention: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, kind, wanted in (
            ("attention", AttentionSpec, "an AttentionSpec"),
            ("mlp", MLPSpec, "an MLPSpec"),
            ("rotary", (RotarySpec, NoneType), "a RotarySpec or None"),
        ):
            if not isinstance(value := getattr(self, name), kind):
                got = type(value).__name__
                raise ValueError(f"DecoderSpec: {name} must be {wanted}, got {got}")
        if not isinstance(self.norm, str) and self.norm not in (nn.RMSNorm, nn.LayerNorm):
            raise ValueError(
                f"DecoderSpec: norm must be a name, nn.RMSNorm or nn.LayerNorm, got {self.norm!r}"
            )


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
