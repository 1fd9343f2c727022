"""`sample` as a logits processor for transformers' `generate`."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from spotweld.sampling import sample


@dataclass(frozen=True, kw_only=True, eq=False)
class Sampler:
    """Draws each row's token with `sample`, whose options it has, and leaves `generate` no other.

    Put it last in `logits_processor`, and pass `do_sample=False`, or `generate` filters and draws
    once more to get the same token. The scores that `generate` returns are then 0 and -inf.
    """

    __module__ = "spotweld.integrations"

    temperature: float | Tensor = 1.0
    top_k: int | Tensor = 0
    top_p: float | Tensor = 1.0
    min_p: float | Tensor = 0.0
    generator: Generator | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        ids = sample(scores, **vars(self))
        return torch.full_like(scores, -torch.inf).scatter_(-1, ids.unsqueeze(-1), 0.0)
