"""The whole DSA block as a module. docs/dsa_block.md gives its stored format and its cache's."""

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
    """The attention block of GLM-5.3-Flash, for inference. Make one with `from_transformers`.

    The constructor shares the memory of its matrices, which have the layer's dtype. The rest is
    kept in float32, through any cast. R is the rank of the queries, C the width of the latents, D
    that of the indexer's heads and I their number.

    Args:
        in_proj: `[R + C + 2 D + I, hidden]`: to the query's latent, the cached latent, the
            indexer's key, its gate, and its heads' weights.
        q_norm, kv_norm: `[R]` and `[C]`, the weights of two RMSNorms with `eps`.
        key_norm_weight, key_norm_bias: `[D]`, of a LayerNorm with `key_eps`.
        ape: `[pool_size, D]`.
        q_proj: `[heads * query width + I * D, R]`: to the heads' queries, then the indexer's.
        key_up: `[heads, C, query width]`, each head's key weight transposed.
        value_up: `[heads, value width, C]`.
        out_proj: `[hidden, heads * value width]`.
        top_k, tail: As for `select_tokens`.
        cache_scale: `latent_write`'s `scale`, as a number.
        group: The torch.distributed ranks that have the other heads. Outputs are summed over it.
        settings: A state dict's. It stands for `eps`, `key_eps`, `top_k`, `tail` and `cache_scale`
            where they are None. Without it they are 1e-5, 1e-6, 2048, True and 1.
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
        """A copy of transformers' `Glm5NextTextAttention`, with its device and dtype.

        Given a `group` of torch.distributed ranks, each keeps an equal share of the heads.

        Raises:
            ValueError: The config has something that the layer lacks. The error names the field.
        """
        arguments = _transformers.arguments_of(attention, *_shard_of(group))
        return cls(**arguments, cache_scale=cache_scale, group=group)

    def new_cache(self, num_pages: int, page_size: int = 64) -> Cache:
        """Zeros, on the layer's device. `page_size` is in tokens, and a multiple of a pool's."""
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
        """Writes the tokens to the cache, and attends from each to its sequence up to itself.

        Every earlier position of a token's sequence was written before the call, or comes before
        the token in it. Later ones are never read, so to reject drafts just write their positions
        again. In a call with up to 16 tokens, each gets the bits that it would get alone.

        A sequence or position outside the table, or a needed page outside the cache, raises
        ValueError: on a GPU, from `spotweld.check()` or a later call.

        Args:
            x: `[T, hidden]`, already normalized, in the layer's dtype.
            block_table: `[sequences, pages]` page ids. It and the next two are int32 or int64.
            positions: `[T]`. A negative one is padding, which writes nothing and gives zeros.
            seq_ids: `[T]`, rows of the table. None means that token t is of sequence t.
            out: Where to write, in the layer's dtype or float32. It may be `x`.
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
            rest[-1].append(str(error))  # The messages that load_state_dict raises together.
            return
        errors = len(rest[-1])
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        if len(rest[-1]) == errors:
            vars(self).update(loaded)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy is in the same group, which cannot be copied."""
        memo[id(self.group)] = self.group
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every move and cast comes through here."""
        vectors = [self._parameters[name] for name in _VECTORS]

        def keeping_float32(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_cast_vector = result.dtype != tensor.dtype and any(tensor is v for v in vectors)
            return tensor.to(result.device) if is_cast_vector else result

        super()._apply(keeping_float32, recurse)  # type: ignore[no-untyped-call]
        return self


def _shard_of(group: Any) -> tuple[int, int]:
    """This rank, and the number of ranks."""
    return (0, 1) if group is None else (group.rank(), group.size())


def _read(name: str, tensor: Tensor, group: Any, heads: int) -> dict[str, Any]:
    """A whole layer's settings suit a shard only if it has been given a part of the heads."""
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
