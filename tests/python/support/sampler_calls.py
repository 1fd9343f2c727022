"""Calls of the samplers with every adjustment, and checks of their results."""

import torch

import spotweld
from draws import MARGIN, assert_exact_draws, nudged, philox, replay
from helpers import FP32_ROUNDOFF, assert_rounded_once
from spotweld import reference

FILTERS = ("temperature", "top_k", "top_p", "min_p")
PENALTIES = "repetition_penalty presence_penalty frequency_penalty"


def mixed_options(rows, width, device):
    """A mix of every route: greedy, unfiltered, and k on both sides of each limit."""

    def choose(*values):
        return torch.tensor(values)[torch.randint(len(values), (rows,))].to(device)

    return {
        "temperature": choose(0.0, 0.3, 0.7, 1.0, 1.0, 1.0, 1.3, 5.0),
        "top_k": choose(-1, 0, 0, 1, 2, 20, 50, 128, 129, 256, 257, 2000, width // 2, width - 1),
        "top_p": choose(0.0, 0.01, 0.5, 0.9, 0.9, 0.95, 1.0, 1.0, 1.0),
        "min_p": choose(0.0, 0.0, 0.0, 0.0, 0.001, 0.1, 1.0),
        "seed": torch.randint(-(2**63), 2**63 - 1, (rows,)).to(device),
        "offset": torch.randint(2**40, (rows,)).to(device),
    }


def adjustments(rows, width, dtype, device):
    """Every adjustment, different in each row. The last token is always allowed."""

    def uniform(*shape):
        return torch.rand(rows, *shape, device=device)

    allowed = uniform(width) < 0.8
    allowed[:, -1] = True
    return {
        "logit_bias": (2 * uniform(width) - 1).to(dtype),
        "token_mask": spotweld.pack_token_mask(allowed),
        "token_counts": (uniform(width) ** 8 * 5).int(),
        "prompt_mask": spotweld.pack_token_mask(uniform(width) < 0.2),
        "repetition_penalty": 0.5 + 1.5 * uniform(),
        "presence_penalty": (2 * uniform() - 1).to(dtype),
        "frequency_penalty": uniform() - 0.5,
    }


def draw_call(rows, dtype, device, width=1000, **constants):
    logits = (3 * torch.randn(rows, width, device=device)).to(dtype)
    options = mixed_options(rows, width, device) | adjustments(rows, width, dtype, device)
    return {"logits": logits, **options, **constants}


def without_key(call):
    return {name: value for name, value in call.items() if name not in ("seed", "offset")}


def distribution_call(rows, dtype, device, width=1000):
    return without_key(draw_call(rows, dtype, device, width))


def verify_call(sequences, dtype, device, width=1000, drafts=3):
    """The drafts come from a distribution near the target's, and some end early."""
    call = draw_call(sequences, dtype, device, width)
    logits = (3 * torch.randn(sequences, drafts + 1, width, device=device)).to(dtype)
    near = logits[:, :-1] + 0.3 * torch.randn(sequences, drafts, width, device=device)
    bias, mask = call["logit_bias"][:, None], call["token_mask"][:, None]
    probs = reference.adjust_logits(near, logit_bias=bias, token_mask=mask).softmax(-1)
    ids = (probs / torch.empty_like(probs).exponential_()).argmax(-1)
    ids = ids.masked_fill(torch.rand(ids.shape, device=device) < 0.1, -1)
    return call | {"logits": logits, "draft_ids": ids, "draft_probs": probs}


def split(options):
    """The filters, and the adjustments."""
    filters = {name: value for name, value in options.items() if name in FILTERS}
    return filters, {name: value for name, value in options.items() if name not in FILTERS}


def check_draws(ids, logits, seed, offset, **options):
    filters, adjusted = split(options)
    logits = reference.adjust_logits(logits, **adjusted)
    return assert_exact_draws(ids, logits, seed, offset, **filters)


def assert_logprobs(actual, exact):
    """The log's argument has the few roundings of the weights, and the sum has two more."""
    assert torch.equal(actual.isneginf(), exact.isneginf())
    actual, exact = actual[exact.isfinite()], exact[exact.isfinite()]
    assert_rounded_once(actual, exact, FP32_ROUNDOFF * (16 + 2 * exact.abs()))


def check_info(result, logits, top_logprobs=0, **options):
    check_draws(result.ids, logits, **options)
    assert result.valid.all()
    mask = options.get("token_mask")
    exact = reference.adjust_logits(logits, token_mask=mask).double().log_softmax(-1)
    assert_logprobs(result.logprob, exact.gather(-1, result.ids[..., None])[..., 0])
    if top_logprobs:
        ids, exact = reference.top_logprobs(logits, top_logprobs, mask)
        assert torch.equal(result.top_ids, ids)
        assert_logprobs(result.top_logprobs, exact)


def check_processed(result, logits, top_p=1.0, min_p=0.0, **options):
    """Only a token at the very edge of top-p or min-p may go either way. Returns the exact logits
    of the tokens that were kept."""
    min_p = torch.as_tensor(min_p, device=logits.device).double()
    fewest, most = (
        reference.process_logits(
            logits,
            top_p=nudged(top_p, nudge, logits.device),
            min_p=(min_p * (1 - 100 * nudge)).clamp(max=1),
            **options,
        )
        for nudge in (-MARGIN, MARGIN)
    )
    kept = ~result.isneginf()
    assert kept[~fewest.isneginf()].all()
    assert_rounded_once(result[kept], most[kept], FP32_ROUNDOFF * most[kept].abs())
    return most.where(kept, -torch.inf)


def check_distribution(result, logits, **options):
    """An exponent is rounded four times. The sum has the errors of its terms, by their shares."""
    kept = check_processed(spotweld.process_logits(logits, **options), logits, **options)
    exact = kept.softmax(-1)
    error = exact * 4 * (kept.amax(-1, keepdim=True) - kept).nan_to_num(0, 0)
    error += exact * (error.sum(-1, keepdim=True) + 16)
    assert_rounded_once(result, exact, FP32_ROUNDOFF * error + 2.0**-125 * (exact > 0))


def replay_verification(nudge, logits, draft_ids, seed, offset, draft_probs=None, **options):
    """The ids by the rules of `spotweld.verify_draft`, with every edge moved by `nudge`."""
    filters, adjusted = split(options)
    device = logits.device
    seed, offset = (torch.as_tensor(value, device=device) for value in (seed, offset))
    subsequence = torch.arange(len(logits), device=device) * (seed.ndim == 0)
    top_p = nudged(filters.get("top_p", 1.0), nudge, device)
    rows = reference.draft_targets(logits, draft_ids, **adjusted).log()
    reached, ids = torch.ones(len(logits), dtype=torch.bool, device=device), []
    paths = []
    for position, draft in enumerate(torch.nn.functional.pad(draft_ids, (0, 1), value=-1).T):
        first = position + 1 << 20
        token, path = replay(rows[:, position], seed, offset, nudge, first_pick=first, **filters)
        if draft_probs is not None and position < draft_ids.shape[1]:
            p = reference.sampling_distribution(rows[:, position], **filters | {"top_p": top_p})
            q, place = draft_probs[:, position].double(), draft.clamp(min=0).long()[:, None]
            test, share = (
                (philox(seed, offset, subsequence, first + 2**19 + i) + nudge).clamp(0, 1 - 1e-12)
                for i in range(2)
            )
            passes = test * q.gather(1, place)[:, 0] < p.gather(1, place)[:, 0]
            ends = (p - q).clamp(min=0).cumsum(-1)
            replacement = (ends <= share[:, None] * ends[:, -1:]).sum(-1)
            token = torch.where(draft < 0, token, torch.where(passes, draft, replacement))
        ids.append(token.where(reached, -1))
        paths.append(path.where(reached, 0))
        reached = reached & (token == draft)
    return torch.stack(ids, 1), torch.stack(paths, 1)


def check_verification(result, **call):
    """Returns the share of the sequences whose tokens rounding cannot have changed."""
    ids, accepted = result
    low, high = (replay_verification(nudge, **call) for nudge in (-10 * MARGIN, 10 * MARGIN))
    certain = ((low[0] == high[0]) & (low[1] == high[1])).all(-1)
    torch.testing.assert_close(ids[certain], low[0][certain])
    torch.testing.assert_close(accepted, (ids >= 0).sum(-1) - 1)
    return certain.double().mean().item()
