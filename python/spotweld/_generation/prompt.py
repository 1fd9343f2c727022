"""A call's inputs, as transformers has prepared them."""

import inspect
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from spotweld._generation.transfers import HOST

_IS_RENAMED = "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if _IS_RENAMED else "past_key_values"
"""The cache's keyword, which transformers 5.24 renamed."""

_USUAL = (CACHE, "attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep")


class Prompt:
    """Reading a tensor waits for the device, so do that before the prefill is queued."""

    def __init__(self, ids: Tensor, config: Any, keywords: dict[str, Any]) -> None:
        self.ids, self.config, self.keywords = ids, config, keywords
        self.cache: Any = keywords.get(CACHE)
        self.embeddings: Tensor | None = keywords.get("inputs_embeds")
        self.others = [k for k, value in keywords.items() if k not in _USUAL and _is_given(value)]
        """The names of the other inputs, such as images."""

    @cached_property
    def mask(self) -> Tensor:
        """`[B, S]` booleans on the host, which also cover the tokens that are in the cache."""
        mask: Tensor | None = self.keywords.get("attention_mask")
        if mask is not None:
            return mask.cpu().bool()
        # Recent releases drop a mask of all ones, and note its length.
        length = getattr(self.config, "_mask_length", self.keywords["position_ids"].shape[-1])
        return torch.ones(len(self.ids), length, dtype=torch.bool, device=HOST)

    @cached_property
    def last_positions(self) -> Tensor:
        """The end of `position_ids`, on the host."""
        return self.keywords["position_ids"][..., -1:].cpu()  # type: ignore[no-any-return]

    @cached_property
    def has_gaps(self) -> bool:
        """Whether any padding follows a token."""
        return bool((self.mask[:, :-1] > self.mask[:, 1:]).any())

    @property
    def length(self) -> int:
        """The number of tokens or embeddings that were passed."""
        return (self.ids if self.embeddings is None else self.embeddings).shape[1]

    @property
    def is_plain(self) -> bool:
        """Whether it is text that starts at the beginning, to run in one causal pass."""
        if self.others or self.has_gaps or self.config.prefill_chunk_size is not None:
            return False
        is_whole = self.keywords["position_ids"].shape[-1] == self.length
        return bool(is_whole and self.cache.get_seq_length() == 0)

    @property
    def returns_cache(self) -> bool:
        return bool(self.config.return_dict_in_generate or hasattr(self.cache, "_is_user_defined"))


def _is_given(value: object) -> bool:
    """Recent releases give a model that takes images an empty dict when the prompt has none."""
    return bool(value) if isinstance(value, dict) else value is not None
