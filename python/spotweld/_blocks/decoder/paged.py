"""The interface through which a decoder's attention uses a paged KV cache."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from spotweld._core.quantized import Quantized
from spotweld._core.scheme import Scheme
from spotweld.rope import apply_rotary_pos_emb, qk_norm_rope


class Rotation(NamedTuple):
    """What a layer does to its queries and keys, as the arguments of `qk_norm_rope`.

    Both weights are None if there is no norm to fuse. The tables are `[1 or B, S, R / 2]`.
    """

    q_weight: Tensor | None
    k_weight: Tensor | None
    cos: Tensor
    sin: Tensor
    eps: float = 1e-6
    weight_offset: float = 0.0
    interleaved: bool = False

    def apply(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        q_weight, k_weight, cos, sin, eps, offset, interleaved = self
        if q_weight is None or k_weight is None:
            return apply_rotary_pos_emb(q, k, cos, sin, interleaved=interleaved)
        operands = q, k, q_weight, k_weight, cos, sin
        return qk_norm_rope(*operands, eps=eps, weight_offset=offset, interleaved=interleaved)


class PagedLayers(ABC):
    """A cache that also attends. It knows which keys each query sees, so it needs no mask."""

    def skips_to_last_token(self, layer: int) -> bool:
        """Whether `attend` gives only each row's last token, as nothing would read the others."""
        return False

    @abstractmethod
    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Rotation | None,
        *,
        scale: float,
        window: int | None,
        softcap: float | None,
        precision: str | None,
        quant: Scheme | None,
    ) -> Tensor | Quantized:
        """Applies `rotation`, stores the new keys and values, and attends causally.

        `q`, `k` and `v` are `[B, S, heads, D]`, and may be overwritten. The result may have `B` and
        `S` joined. `window` is transformers' `sliding_window`, which counts the query's own key.
        The other keywords are those of `attention`.
        """
