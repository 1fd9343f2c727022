"""A decoder's self-attention: fused projections and RoPE, and our attention or the model's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import sdpa_attention

from spotweld import _backends
from spotweld._backends.keys import KeyRange, Keys
from spotweld._backends.operands import PRECISION
from spotweld._blocks.decoder.masks import as_eager_mask, as_sdpa_mask, keys_of
from spotweld._blocks.decoder.paged import PagedLayers
from spotweld._blocks.decoder.rotation import prepare_rotation
from spotweld._blocks.linears import (
    Activations,
    input_scheme,
    project,
    project_merged,
    shared_input,
)
from spotweld._blocks.sdpa import (
    describe_attention,
    describe_precision,
    is_sdpa_chosen,
    replaces_sdpa,
)
from spotweld._blocks.specs import AttentionSpec
from spotweld._blocks.sublayer import Sublayer
from spotweld._core.dispatch import is_distributed
from spotweld._patching.known import known_function
from spotweld._patching.modules import has_foreign_hooks
from spotweld._patching.replacing import as_keywords, stock_parameters
from spotweld.nn._distributed import from_local_columns, local_columns

_SDPA = known_function(sdpa_attention, "sdpa_attention_forward")
_UNUSED_BY_SDPA = ("position_ids", "use_cache", "output_hidden_states")
_CAUSAL, _ALL = KeyRange(causal=True), KeyRange()


class DecoderAttention(Sublayer):
    _spec: AttentionSpec
    _modeling: Any
    _default_eager: Any
    config: Any
    head_dim: int
    is_causal: bool
    layer_idx: int
    num_key_value_groups: int
    scaling: float

    def forward(self, hidden_states: Activations, *arguments: Any, **options: Any) -> Any:
        spec, modules = self._spec, self._modules
        if arguments:
            options = as_keywords(type(self), arguments, options)
        # transformers 5.24 renamed the cache's parameter, and began to give it the other keywords.
        is_renamed = "cache" in stock_parameters(type(self))
        cache_keyword = "cache" if is_renamed else "past_key_values"
        cache = options.get(cache_keyword)
        if spec.needs_stock is not None and spec.needs_stock(self, cache, options):
            return super().forward(hidden_states, **options)
        mask = options.pop("attention_mask", None)
        options.pop(cache_keyword, None)
        for name in spec.unused:
            options.pop(name, None)

        (q, k, v), sharded_like = self._project_heads(hidden_states)
        q, k, rotation = prepare_rotation(self, q, k, options)
        tokens = q.shape[:2]
        window = None if spec.window is None else spec.window(self)
        softcap = None if spec.softcap is None else spec.softcap(self)
        if isinstance(cache, PagedLayers):
            if not self.is_causal:
                raise ValueError(
                    "accelerate: a paged cache needs causal attention, got bidirectional"
                )
            scores: Any = {"scale": self.scaling, "window": window, "softcap": softcap}
            scores["precision"] = self.__dict__.get(PRECISION)
            scores["quant"] = input_scheme(modules[spec.out])
            attended, weights = cache.attend(self.layer_idx, q, k, v, rotation, **scores), None
            if cache.skips_to_last_token(self.layer_idx):
                tokens = torch.Size((len(q), 1))
        else:
            if rotation is not None:
                q, k = rotation.apply(q, k)
            k, v = k.transpose(1, 2), v.transpose(1, 2)
            if cache is not None:
                extra = {"kwargs": options} if is_renamed else {}
                k, v = cache.update(k, v, self.layer_idx, **extra)
            attended, weights = self._attend(q, k, v, mask, window, softcap, options)
        if isinstance(attended, Tensor):
            attended = from_local_columns(attended.reshape(*tokens, -1), sharded_like)
            y = project(modules[spec.out], attended)
        else:
            y = project(modules[spec.out], attended).view(*tokens, -1)
        return y if spec.out_dropout is None else modules[spec.out_dropout](y), weights

    def is_eager_by_default(self) -> bool:
        """Whether the model has eager attention only because SDPA lacks its soft cap."""
        config, eager = self.config, self._modeling.eager_attention_forward
        if eager is not self._default_eager or config._attn_implementation != "eager":
            return False
        return not (config.output_attentions or has_foreign_hooks(self))  # They read the weights.

    def fusion_status(self) -> tuple[str, str]:
        """The state and the reason that `report` shows."""
        name, precision = self.config._attn_implementation, vars(self).get(PRECISION)
        projection = self.input_projections()[0]
        if name == _backends.NAME:
            return "fused", describe_precision(projection, precision)
        if name != "sdpa" and not self.is_eager_by_default():
            return "fused", f"The model's {name} attention"
        if self._modeling.ALL_ATTENTION_FUNCTIONS["sdpa"] is not _SDPA:
            return "partly fused", "Its sdpa function is not one that Spotweld knows, so that runs"
        if self.training:
            return "fused", "PyTorch's attention, as the model is in training mode"
        if self._spec.softcap and self._spec.softcap(self) is not None and not is_sdpa_chosen():
            return "fused", f"{describe_precision(projection, precision)}, with the soft cap"
        return "fused", describe_attention(projection, self.head_dim, precision)

    def _project_heads(self, x: Activations) -> tuple[Sequence[Tensor], Tensor | None]:
        """This rank's Q, K and V as `[B, S, heads, D]`, and a tensor that shows their sharding."""
        layers, head_dim = self.input_projections(), self.head_dim
        if len(layers) == 1:
            qkv = project(layers[0], x).unflatten(-1, (-1, head_dim))
            key_heads = qkv.shape[-2] // (self._group_size() + 2)
            heads = [qkv.shape[-2] - 2 * key_heads, key_heads, key_heads]
            return qkv.split_with_sizes(heads, -2), None
        if (qkv := project_merged(layers, x)) is not None:
            heads = [layer._parameters["weight"].shape[0] // head_dim for layer in layers]
            return qkv.view(*qkv.shape[:-1], -1, head_dim).split_with_sizes(heads, -2), None
        x = shared_input(layers, x)
        outputs = [layer(x) for layer in layers]
        q, k, v = (local_columns(y).unflatten(-1, (-1, head_dim)) for y in outputs)
        self._require_equal_sharding(q.shape[-2], k.shape[-2])
        return (q, k, v), outputs[2]

    def _group_size(self) -> int:
        return self.num_key_value_groups if self._spec.grouped_query else 1

    def _require_equal_sharding(self, query_heads: int, key_heads: int) -> None:
        """If only Q is sharded, attention would pair this rank's queries with the wrong keys."""
        if key_heads in (1, query_heads // self._group_size()):
            return
        q, k, v = self._input_projections
        if is_distributed(getattr(self._modules[q], "weight", None)):
            raise ValueError(
                f"accelerate: {k} and {v} must be sharded as {q} is, got "
                f"{query_heads} query heads and {key_heads} key heads on this rank"
            )

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        window: int | None,
        softcap: float | None,
        options: dict[str, Any],
    ) -> Any:
        """`q` and the result are `[B, S, heads, D]`. `k` and `v` are `[B, heads, keys, D]`."""
        spec, modeling = self._spec, self._modeling
        attend = modeling.ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, modeling.eager_attention_forward
        )
        batch, queries, keys = *q.shape[:2], k.shape[2]
        is_causal = queries > 1 and self.is_causal and options.get("is_causal") is not False
        is_eager = attend is self._default_eager and self.is_eager_by_default()
        is_usual = (attend is _SDPA or is_eager) and not self.training and _sdpa_ignores(options)
        if is_usual and replaces_sdpa(q, k, v, at_any_speed=is_eager or softcap is not None):
            visible: Keys | None
            if is_eager:
                seen = as_sdpa_mask(mask, self.layer_idx)
                visible = keys_of(seen, (batch, queries, keys), window, self.layer_idx)
            elif mask is not None:
                visible = keys_of(mask, (batch, queries, keys), window, self.layer_idx)
            elif is_causal:
                visible = _CAUSAL
                if keys > queries:  # The rest of a static cache is still empty.
                    k, v = k[:, :, :queries], v[:, :, :queries]
            else:
                visible = _ALL
            if visible is not None:
                precision = self.__dict__.get(PRECISION)
                scores = {"scale": self.scaling, "softcap": softcap, "precision": precision}
                return visible.attend(q, k, v, **scores), None
        q = q.transpose(1, 2)
        if spec.window is not None:
            options = {"sliding_window": window} | options
        if spec.softcap is not None:
            options = {"softcap": softcap} | options
        if softcap is not None and attend is _SDPA and not is_sdpa_chosen():
            attend = modeling.eager_attention_forward  # SDPA would ignore the cap.
            mask = as_eager_mask(mask, q, keys, is_causal, options.get("position_bias"))
        dropout = spec.dropout(self) if self.training else 0.0
        return attend(self, q, k, v, mask, dropout=dropout, scaling=self.scaling, **options)


def _sdpa_ignores(options: dict[str, Any]) -> bool:
    """Whether no keyword changes the attention, as a position bias or a paged cache would."""
    for name, value in options.items():
        if name not in _UNUSED_BY_SDPA and value is not None and value is not False:
            return False
    return True
