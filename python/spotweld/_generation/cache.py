"""A batch's keys and values in pages, and the copies to and from transformers' cache.

Padding is not stored. A row's pages are consecutive, so its next slot is always one more.
"""

from typing import Any

import torch
from torch import Tensor

from spotweld._generation.transfers import HOST, upload, upload_to
from spotweld._generation.workspace import Workspace
from spotweld.fmha import write_kv_cache

PAGE_SIZE = 64
_SPARE_TOKENS = 4096
"""Growing costs a capture, so a batch gets room for this many more tokens, or for half its text."""
_PAGE_MULTIPLE = 16
"""Calls of about the same size can then use the same pages, and so the same graph."""


class PagedCache:
    def __init__(self, workspace: Workspace, mask: Tensor, limit: int) -> None:
        """`mask` is the prompt's, on the host. A row will get at most `limit` more tokens."""
        self._workspace, self._mask, self._limit = workspace, mask, limit
        self._used_layers: set[int] = set()
        self.prompt_lengths = mask.sum(1)
        pages = self._pages_for(0)
        if pages.sum() > workspace.page_count:
            workspace.layers.clear()
        self._lay_out(pages)

    @property
    def next_slots(self) -> Tensor:
        """The slot of each row's first token after the prompt."""
        return self._first_pages * PAGE_SIZE + self.prompt_lengths

    def prompt_slots(self) -> Tensor:
        """`[B, S]` on the host, with -1 for padding."""
        slots = self._mask.cumsum(1) + (self._first_pages * PAGE_SIZE - 1).unsqueeze(1)
        return slots.where(self._mask, -1)

    def upload_block_table(self) -> Tensor:
        """Every row is as wide as there are pages, so that one graph serves any lengths."""
        total = self._workspace.page_count
        table = self._first_pages.unsqueeze(1) + torch.arange(total, device=HOST)
        out = self._workspace.tensor("block table", table.shape, torch.int32)
        return upload_to(out, table.clamp(max=total - 1).int())

    def pages(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's pages, which are made on first use for heads like those of `k` and `v`."""
        self._used_layers.add(layer)
        layers = self._workspace.layers
        pages = layers.get(layer)
        if pages is None or pages[0].dtype != k.dtype or pages[0].shape[2:] != k.shape[2:]:
            self._workspace.drop_graphs()
            pages = layers[layer] = self._new_pages(k), self._new_pages(v)
        return pages

    def grow(self, count: int) -> None:
        """Makes room for at least `count` tokens after each prompt."""
        old_pages, old_counts = self._first_pages, self._page_counts
        self._lay_out(self._pages_for(count))
        moves = (self._first_pages - old_pages).repeat_interleave(old_counts)
        targets = upload(torch.arange(len(moves), device=HOST) + moves, self._workspace.device)

        def moved(old: Tensor) -> Tensor:
            return self._new_pages(old).index_copy_(0, targets, old[: len(targets)])

        self._workspace.drop_graphs()
        layers = self._workspace.layers
        for layer in layers:  # One at a time, which keeps the peak of memory low.
            layers[layer] = moved(layers[layer][0]), moved(layers[layer][1])

    def load(self, cache: Any) -> None:
        """Copies the prompt from transformers' cache, whose sliding layers have only its end."""
        slots = upload(self.prompt_slots(), self._workspace.device)
        for index, layer in enumerate(cache.layers):
            k, v = layer.keys.transpose(1, 2), layer.values.transpose(1, 2)
            write_kv_cache(k, v, *self.pages(index, k, v), slots[:, slots.shape[1] - k.shape[1] :])

    def store(self, cache: Any, count: int) -> None:
        """Appends what transformers' cache lacks of the prompt and of the next `count` tokens."""
        later = self.next_slots.unsqueeze(1) + torch.arange(count, device=HOST)
        slots = torch.cat([self.prompt_slots(), later], 1)[:, cache.get_seq_length() :]
        slots = upload(slots, self._workspace.device)
        is_padding, slots = (slots < 0)[..., None, None], slots.clamp(min=0)
        for index in sorted(self._used_layers):
            pages = self._workspace.layers[index]
            k, v = (part.flatten(0, 1)[slots].masked_fill_(is_padding, 0) for part in pages)
            cache.update(k.transpose(1, 2), v.transpose(1, 2), index)

    def _pages_for(self, count: int) -> Tensor:
        lengths = self.prompt_lengths
        spare = max(_SPARE_TOKENS // len(lengths), (int(lengths.max()) + count) // 2)
        return (lengths + min(count + spare, self._limit)) // PAGE_SIZE + 1

    def _lay_out(self, pages: Tensor) -> None:
        """Gives each row its pages, and an equal share of those that are left."""
        workspace, needed = self._workspace, int(pages.sum())
        if needed > workspace.page_count:
            workspace.page_count = needed + -needed % _PAGE_MULTIPLE
        total = workspace.page_count
        self._page_counts = pages = pages + (total - needed) // len(pages)
        self._first_pages = pages.cumsum(0) - pages
        self.room = int((pages * PAGE_SIZE - self.prompt_lengths).min())
        """The number of tokens that fit after every prompt."""

    def _new_pages(self, like: Tensor) -> Tensor:
        shape = self._workspace.page_count, PAGE_SIZE, *like.shape[2:]
        return self._workspace.empty(shape, like.dtype)
