"""What one forward pass gets as its cache: the pages, and the place of its tokens in them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from spotweld._blocks.decoder.paged import PagedLayers, Rotation
from spotweld._blocks.linears import Activations
from spotweld._generation.cache import PagedCache
from spotweld.fmha import attention, paged_attention, write_kv_cache
from spotweld.rope import qk_norm_rope_and_cache


@dataclass
class PromptAttention(PagedLayers):
    """For a prompt with nothing before it, of which only the last logits are wanted."""

    cache: PagedCache
    slots: Tensor
    key_starts: Tensor | None
    """The padding on the left of each row."""
    last_layer: int

    def skips_to_last_token(self, layer: int) -> bool:
        return layer == self.last_layer

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None, **options: Any
    ) -> Activations:
        _rotate_and_store(q, k, v, rotation, self.cache.pages(layer, k, v), self.slots)
        if self.skips_to_last_token(layer):
            q = q[:, -1:]
        result: Activations = attention(
            q, k, v, causal=True, key_starts=self.key_starts, **_for_operator(options)
        )
        return result


@dataclass
class StepAttention(PagedLayers):
    """For later tokens. With one in each row, `cu_seqlens_q` is None."""

    cache: PagedCache
    slots: Tensor
    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor | None

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None, **options: Any
    ) -> Activations:
        pages = self.cache.pages(layer, k, v)
        _rotate_and_store(q, k, v, rotation, pages, self.slots)
        del options["precision"]  # It applies only to prompts.
        sequences = self.block_table, self.seq_lens
        result: Activations = paged_attention(
            q.flatten(0, 1),
            *pages,
            *sequences,
            cu_seqlens_q=self.cu_seqlens_q,
            **_for_operator(options),
        )
        return result


def _for_operator(options: dict[str, Any]) -> dict[str, Any]:
    window = options["window"]
    return options if window is None else options | {"window": (window - 1, 0)}


def _rotate_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotation: Rotation | None,
    pages: tuple[Tensor, Tensor],
    slots: Tensor,
) -> None:
    if rotation is None:
        write_kv_cache(k, v, *pages, slots)
        return
    q_weight, k_weight, cos, sin, eps, offset, interleaved = rotation
    operands = q, k, v, q_weight, k_weight, cos, sin, *pages, slots
    qk_norm_rope_and_cache(
        *operands, eps=eps, weight_offset=offset, interleaved=interleaved, inplace=True
    )
