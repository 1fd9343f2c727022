"""The whole DSA block as a module."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from spotweld._core import dispatch, outputs, settings
from spotweld._core.settings import BakedSettings, note_capture
from spotweld.dsa import _transformers
from spotweld.dsa._cache import Cache

_VECTORS = ("q_norm", "kv_norm", "key_norm_weight", "key_norm_bias", "ape")
_WEIGHTS = ("in_proj", *_VECTORS, "q_proj", "key_up", "value_up", "out_proj")
_RANKS = dict(zip(_WEIGHTS, (2, 1, 1, 1, 1, 2, 2, 3, 3, 2), strict=True))
_DEFAULTS = {"eps": 1e-5, "key_eps": 1e-6, "top_k": 2048, "tail": True, "cache_scale": 1.0}
_run = dispatch.define("dsa_layer")


class Layer(BakedSettings):
    """The attention block of GLM-5.3-Flash. Make one with `from_transformers`.

    For the token `x` at position `t`, it computes the following. The caller adds the residual.

        r, c, k, g, w = in_proj @ x
        store e4m3(rmsnorm(c) / cache_scale)                   latent_write
        store layernorm(k), g, and the key of a finished pool  index_write
        q, qi = q_proj @ rmsnorm(r)
        score each complete pool with qi and w                 index_scores
        select the best pools' tokens, and the tail            select_tokens
        a[h] = key_up[h] @ q[h]                                head_linear
        u[h] = attention of a[h], scaled by 1 / sqrt(Q)        sparse_attention
        y = out_proj @ concat(value_up[h] @ u[h])

    Until a sequence outgrows the selection, this is ordinary causal attention. After that, a token
    that completes a pool has no tail, so it attends to itself only if that pool is selected.

    **Accuracy.** With random weights, the FP8 cache moves the output by about 3.3%, far more than
    any other rounding. Pools whose scores nearly tie can swap places between dtypes, devices and
    batch sizes. So compare two implementations' selections as sets, and their attention on one
    selection. On a GPU, a float32 layer is much slower than a 16-bit one.

    **Stored format.** The state dict's keys are the constructor's ten weights and `settings`, so
    `Layer(**layer.state_dict())` rebuilds a layer. `settings` is a uint8 tensor that holds a JSON
    object: `eps`, `key_eps`, `top_k`, `tail`, `cache_scale`, the number of heads, and the shard's
    rank and number of ranks. `load_state_dict` applies it if it is present. A shard loads only into
    a layer with the same rank and group size, and a whole layer loads into a shard only after you
    have cut its heads. Once a CUDA graph has captured the layer, loading other settings is an
    error: use `assign=True`, and capture again.

    The constructor shares the memory of the five matrices, which have the layer's dtype. The other
    weights stay float32 through any cast. Below, `R` is the width of the compressed query (1536 in
    GLM-5.3-Flash), `C` that of a latent (512), `Q` and `V` those of a head's query and value (256),
    and `I` and `D` the number and width of the indexer's heads (32 and 128). The names after each
    shape are transformers'.

    Args:
        in_proj: `[R + C + 2 * D + I, hidden]`. It stacks `q_a_proj`, `kv_a_proj_with_mqa`, and the
            indexer's `wk`, `index_kpool_compress_gate` and `weights_proj`.
        q_norm, kv_norm: `[R]` and `[C]`, from `q_a_layernorm` and `kv_a_layernorm`.
        key_norm_weight, key_norm_bias: `[D]`, from the indexer's `k_norm`.
        ape: `[pool_size, D]`, from the indexer's `index_kpool_compress_ape`.
        q_proj: `[heads * Q + I * D, R]`. It stacks `q_b_proj` and the indexer's `wq_b`.
        key_up: `[heads, C, Q]`: each head's key rows of `kv_b_proj`, transposed.
        value_up: `[heads, V, C]`: each head's value rows of `kv_b_proj`.
        out_proj: `[hidden, heads * V]`, from `o_proj`.
        eps, key_eps: Those of the two RMSNorms (1e-5) and of the index key's LayerNorm (1e-6).
        top_k, tail: As for `select_tokens` (2048 and True).
        cache_scale: The `scale` of `latent_write`, as a number (1).
        group: The torch.distributed ranks that hold the other heads. Outputs are summed over it.
        settings: From a state dict. It replaces the defaults in brackets above, but not the
            settings that you pass.
    """

    __module__ = "spotweld.dsa"

    in_proj: Parameter
    key_up: Parameter
    ape: Parameter
    eps: float
    key_eps: float
    top_k: int
    tail: bool
    cache_scale: float

    def __init__(
        self,
        *,
        in_proj: Tensor,
        q_norm: Tensor,
        kv_norm: Tensor,
        key_norm_weight: Tensor,
        key_norm_bias: Tensor,
        ape: Tensor,
        q_proj: Tensor,
        key_up: Tensor,
        value_up: Tensor,
        out_proj: Tensor,
        eps: float | None = None,
        key_eps: float | None = None,
        top_k: int | None = None,
        tail: bool | None = None,
        cache_scale: float | None = None,
        group: Any = None,
        settings: Tensor | None = None,
    ) -> None:
        super().__init__()
        vectors = (q_norm, kv_norm, key_norm_weight, key_norm_bias, ape)
        weights = (in_proj, *vectors, q_proj, key_up, value_up, out_proj)
        for name, weight in zip(_WEIGHTS, weights, strict=True):
            kept = dispatch.require_tensor("dsa.Layer", name, weight).detach()
            if kept.dim() != (rank := _RANKS[name]):
                raise ValueError(
                    f"dsa.Layer: {name} shape must be of rank {rank}, got {list(kept.shape)}"
                )
            setattr(self, name, Parameter(kept.float() if name in _VECTORS else kept, False))
        stored = _DEFAULTS if settings is None else _read("settings", settings, group, len(key_up))
        for name, given in zip(_DEFAULTS, (eps, key_eps, top_k, tail, cache_scale), strict=True):
            setattr(self, name, stored[name] if given is None else given)
        self.tail = bool(self.tail)
        self.group = group

    @classmethod
    def from_transformers(
        cls, attention: torch.nn.Module, *, cache_scale: float = 1.0, group: Any = None
    ) -> Self:
        """Copies transformers' `Glm5NextTextAttention`, keeping its device and dtype.

        With a `group` of torch.distributed ranks, each rank keeps an equal share of the heads.
        `in_proj`, the indexer and the cache stay whole on every rank. Every rank then passes the
        same arguments to the layer, and gets the same result.

        Models whose attention has RoPE, such as GLM-5 and DeepSeek-V3.2, are not supported. A
        `ValueError` names the field unless all of these hold:

        - `qk_rope_head_dim` is 0, `attention_bias` is false, and `q_lora_rank` is set.
        - `num_key_value_heads` equals `num_attention_heads`, and the number of ranks divides it.
        - `kv_lora_rank` is at most 1024. `index_kpool` is at most 64, and divides `index_topk`.
        - The layer has its own indexer: its entry in `indexer_types` is "full".
        - The projections are plain `nn.Linear`s, with no quantization or adapter.
        """
        arguments = _transformers.arguments_of(attention, *_shard_of(group))
        return cls(**arguments, cache_scale=cache_scale, group=group)

    def new_cache(self, num_pages: int, page_size: int = 64) -> Cache:
        """Allocates a `Cache` on the layer's device. `page_size` is a multiple of the pool size."""
        pool_size, width = self.ape.shape
        dispatch.require_integer("new_cache", "num_pages", num_pages)
        dispatch.require_integer("new_cache", "page_size", page_size)
        if num_pages < 0:
            raise ValueError(f"new_cache: num_pages must be at least 0, got {num_pages}")
        if page_size < 1 or page_size % pool_size != 0:
            raise ValueError(
                f"new_cache: page_size must be a positive multiple of the pool size, {pool_size}, "
                f"got {page_size}"
            )
        zeros = self.in_proj.new_zeros
        return Cache(
            zeros((num_pages, page_size, self.key_up.shape[1]), dtype=torch.uint8),
            zeros((num_pages, page_size, 2 * width)),
            zeros((num_pages, page_size // pool_size, width)),
        )

    def forward(
        self,
        x: Tensor,
        cache: Cache,
        block_table: Tensor,
        positions: Tensor,
        seq_ids: Tensor | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """Writes the tokens to the cache, and attends from each token to its sequence so far.

        One call takes any mix of prompts, decoding steps and speculative tokens. Every earlier
        position of a token's sequence must already be in the cache, or come before the token in
        this call. Later positions are never read. So to reject speculative tokens, write their
        positions again, and reuse pages without clearing them. In a call with up to 16 tokens, each
        gets the bits that it would get alone.

        To use a CUDA graph, capture the call once with a table that is wide enough for the longest
        sequence. Then change the tensors in place, and mark idle rows as padding.

        Long calls run in chunks of at most 1024 tokens. At GLM-5.3-Flash's sizes, that keeps the
        scratch memory under 320 MB for contexts of up to 8 million tokens.

        Args:
            x: `[T, hidden]`, after the decoder layer's norm, in the layer's dtype.
            block_table: `[sequences, pages]`. Position `i` of sequence `s` is in page
                `block_table[s, i // page_size]`. Entries that no token needs may hold anything.
                This and the next two tensors are int32 or int64, on the layer's device.
            positions: `[T]`, each token's position in its sequence. A negative position marks
                padding, which writes nothing and gives zeros.
            seq_ids: `[T]`, each token's row of `block_table`. By default, token `t` uses row `t`.
            out: Where to write, in the layer's dtype or float32. It may be `x`.

        Raises:
            ValueError: A sequence or position is outside the table, or a needed page is outside the
                cache. On a GPU, see `spotweld.check`.
        """
        if not (isinstance(cache, tuple | list) and len(cache) == len(Cache._fields)):
            raise ValueError(f"dsa.Layer: cache must be a Cache, got {type(cache).__name__}")
        written_with = getattr(cache, "scale", None)
        if written_with is not None and written_with != self.cache_scale:
            raise ValueError(
                f"dsa.Layer: cache_scale must be the one that wrote the cache, {written_with}, got "
                f"{self.cache_scale}. To write over all its pages, set cache.scale to None first."
            )
        y = outputs.empty_like("dsa.Layer", x) if out is None else out
        weights = [self._parameters[name] for name in _WEIGHTS]
        scalars = (self.cache_scale, self.eps, self.key_eps, self.top_k, self.tail)
        _run((x, *cache, block_table, positions, seq_ids, *weights, y), scalars, True)
        if written_with is None and isinstance(cache, Cache):
            cache.scale = float(self.cache_scale)
        note_capture(y, self)
        if self.group is not None:
            total = y.contiguous()
            torch.distributed.all_reduce(total, group=self.group)
            y.copy_(total)  # It does nothing if they are the same tensor.
        return y

    def _current_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _DEFAULTS}

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        share = {"shard": _shard_of(self.group), "heads": len(self.key_up)}
        state[f"{prefix}settings"] = settings.to_tensor(self._current_settings() | share)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """A state dict of format version 1 has no settings, and leaves the layer's as they are."""
        key, ours = f"{prefix}settings", self._current_settings()
        if metadata.get("assign_to_params_buffers", False):
            self._is_captured = False
        try:
            loaded = (
                _read(key, state.pop(key), self.group, len(self.key_up)) if key in state else ours
            )
            self._require_unchanged("dsa.Layer", key, ours, loaded)
        except ValueError as error:
            rest[-1].append(str(error))  # The last argument is PyTorch's list of error messages.
            return
        errors = len(rest[-1])
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        if len(rest[-1]) == errors:
            vars(self).update(loaded)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies all but the process group, which cannot be copied and is shared instead."""
        memo[id(self.group)] = self.group
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps the norms' weights and `ape` in float32 through every move and cast."""
        vectors = [self._parameters[name] for name in _VECTORS]

        def keeping_float32(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_cast_vector = result.dtype != tensor.dtype and any(tensor is v for v in vectors)
            return tensor.to(result.device) if is_cast_vector else result

        super()._apply(keeping_float32, recurse)  # type: ignore[no-untyped-call]
        return self


def _shard_of(group: Any) -> tuple[int, int]:
    """Returns this process's rank in `group`, and the number of ranks."""
    return (0, 1) if group is None else (group.rank(), group.size())


def _read(name: str, tensor: Tensor, group: Any, heads: int) -> dict[str, Any]:
    """Parses stored settings, and checks that they were saved by the same shard.

    A shard may also load a whole layer's settings, if it was given only some of the heads.
    """
    values = settings.from_tensor("dsa.Layer", name, tensor)
    stored, ours = tuple(values.pop("shard", (0, 1))), _shard_of(group)
    is_cut = values.pop("heads", heads) > heads and stored == (0, 1)
    if stored != ours and not is_cut:
        raise ValueError(
            f"dsa.Layer: {name} must be those of rank {ours[0]} of {ours[1]}, as group says, got "
            f"the heads of rank {stored[0]} of {stored[1]}"
        )
    if values.keys() != _DEFAULTS.keys():
        raise ValueError(f"dsa.Layer: {name} must hold {list(_DEFAULTS)}, got {list(values)}")
    return values
