"""Speculative decoding of one sequence: a step checks several drafted tokens at once.

`verify_draft` keeps the model's distribution whatever the drafts are. The host needs each step's
result to draft again, so it cannot run ahead here.
"""

import torch
from torch import Tensor

from spotweld._generation.choice import Choice
from spotweld._generation.decoder import Decoder
from spotweld._generation.drafts import Drafter
from spotweld._generation.text import Text
from spotweld._generation.transfers import HOST, Download, upload
from spotweld.sampling import verify_draft

_BANNED = -1e30
"""Processors ban a token with -inf, or with the lowest finite number."""


def speculate(decoder: Decoder, choice: Choice, text: Text, drafter: Drafter) -> None:
    logits = decoder.prefill()
    choice.start(logits)
    choice.choose(logits, decoder.tokens())
    text.extend(Download(decoder.tokens()[0]).tolist())
    while not text.is_done:
        decoder.fed = text.new_tokens - 1
        drafts, probabilities = drafter.propose(text, most=decoder.limit - text.new_tokens)
        logits = decoder.feed([int(text.host_ids[0, -1]), *drafts])
        processed = _process(choice, text, drafts, logits) if choice.needs_host else []
        if processed:
            logits = torch.stack([scores for _, scores in processed], 1).to(logits.device)
        draft_ids = upload(torch.tensor([drafts], dtype=torch.int64, device=HOST), logits.device)
        ids, _ = verify_draft(
            logits,
            draft_ids,
            probabilities,
            **choice.options,
            seed=choice.seed,
            offset=text.new_tokens,
        )
        tokens = [token for token in Download(ids[0]).tolist() if token >= 0]
        text.extend(tokens, processed)
        drafter.update(text, kept_all=len(tokens) > len(drafts))


def _process(
    choice: Choice, text: Text, drafts: list[int], logits: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """The raw and the processed logits of each position, whose processors see the drafts before it.

    A processor such as a grammar fails on a text that it has ruled out. So none runs after a draft
    that is banned or ends the text. No later token is kept, and those positions repeat the last.
    """
    ids = text.ids(drafts)
    processed = [choice.process(ids[:, : text.length], logits[:, 0])]
    for count, draft in enumerate(drafts, 1):
        _, scores = processed[-1]
        if draft in text.eos or scores[0, draft] < _BANNED:
            return processed + processed[-1:] * (len(drafts) + 1 - count)
        processed.append(choice.process(ids[:, : text.length + count], logits[:, count]))
    return processed
