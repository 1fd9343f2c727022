"""The verification of speculative drafts."""

import torch
from torch import Generator, Tensor

from spotweld._core import dispatch, outputs
from spotweld.sampling._options import key_arguments, one_per_row, option_arguments

_verify_draft = dispatch.define("verify_draft")


def verify_draft(
    logits: Tensor,
    draft_ids: Tensor,
    draft_probs: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    logit_bias: Tensor | None = None,
    token_mask: Tensor | None = None,
    token_counts: Tensor | None = None,
    prompt_mask: Tensor | None = None,
    repetition_penalty: float | Tensor = 1.0,
    presence_penalty: float | Tensor = 0.0,
    frequency_penalty: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    generator: Generator | None = None,
    out: tuple[Tensor | None, Tensor | None] | None = None,
) -> tuple[Tensor, Tensor]:
    """Keeps a prefix of each sequence's drafted tokens, and draws one more token after it.

    The tokens have the distribution that calls of `sample` would give them one by one, whatever
    the draft. A greedy sequence keeps a draft only if it is the argmax. The call is two launches.

    The options are those of `sample`, with a value or a row for each sequence. `token_counts` is of
    the output before the draft, and the penalties at each position also count the drafts before it.
    `token_mask` and `logit_bias` may instead have three dimensions, with a row for each position.
    The random numbers are independent of those that `sample` takes from the same seed and offset.

    Args:
        logits: `[batch, n + 1, vocabulary]`, for up to 1024 drafts. Row `i` holds the logits that
            follow the first `i` drafts.
        draft_ids: `[batch, n]`, as int32 or int64. A -1 ends a sequence's draft early.
        draft_probs: `[batch, n, vocabulary]`, the distributions that the drafts were drawn from, as
            `sampling_distribution` returns them. Leave it out for drafts that were not sampled.
            Sampled drafts are then kept less often, but the result is still exact.
        out: A buffer or None for each result.

    Returns:
        `ids` and `accepted`, both int64. `ids` is `[batch, n + 1]`, and holds the drafts that were
        kept, the new token, and then -1s. `accepted` is `[batch]`, and counts the drafts kept.

    Raises:
        ValueError: A draft id is out of range, or `sample` would refuse a row whose earlier drafts
            were all kept. For values inside a GPU tensor, see `spotweld.check`.
    """
    operator = "verify_draft"
    ids, accepted = outputs.pair(operator, out, "(ids, accepted)")
    if ids is None:
        ids = one_per_row(operator, logits, torch.int64)
    if accepted is None:
        sequences = dispatch.require_tensor(operator, "logits", logits).shape[:1]
        accepted = logits.new_empty(sequences, dtype=torch.int64)
    tensors, numbers = option_arguments(
        operator,
        (temperature, top_k, top_p, min_p),
        (logit_bias, token_mask, token_counts, prompt_mask),
        (repetition_penalty, presence_penalty, frequency_penalty),
    )
    key_tensors, key_numbers = key_arguments(operator, logits, seed, offset, generator)
    _verify_draft(
        (logits, *tensors, *key_tensors, draft_ids, draft_probs, ids, accepted),
        numbers + key_numbers,
        out is not None,
    )
    return ids, accepted
