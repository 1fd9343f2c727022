"""Two ways to judge a sampler: repeat its draws in FP64, or test how often each token came up."""

import torch

from spotweld import reference

MARGIN = 1e-6
"""A share of a row's mass. FP32 weights may fall on either side of an edge that is this near."""


def philox(seed, offset, subsequence, index):
    """Philox4x32-10 of int64 tensors: its first two words, as a fraction of 2^64."""

    def halves(value):
        return value & 0xFFFFFFFF, value >> 32 & 0xFFFFFFFF

    key = halves(seed)
    a, b, c, d = *halves(offset), subsequence, index
    for i in range(10):
        (low0, high0), (low1, high1) = halves(a * 0xD2511F53), halves(c * 0xCD9E8D57)
        first, second = (key[0] + i * 0x9E3779B9), (key[1] + i * 0xBB67AE85)
        a, b, c, d = high1 ^ b ^ halves(first)[0], low1, high0 ^ d ^ halves(second)[0], low0
    return b.double() / 2**32 + a.double() / 2.0**64


def nudged(top_p, nudge, device):
    """Moves the edge of the nucleus. A `top_p` of 0 or 1 has none."""
    top_p = torch.as_tensor(top_p, device=device).double()
    return torch.where((top_p > 0) & (top_p < 1), (top_p + nudge).clamp(0, 1), top_p)


def replay(logits, seed, offset, nudge, *, first_pick=0, top_p=1.0, **filters):
    """The draw by the rules of `spotweld.sample`, with every edge moved by `nudge`.

    Also returns the sum of all its picks. Two replays can reject different tokens and still end on
    the same one, and then a draw that lies between them may end elsewhere.
    """
    rows = logits.shape[:-1]
    seed, offset = (torch.as_tensor(value, device=logits.device) for value in (seed, offset))
    subsequence = torch.arange(rows.numel(), device=logits.device).view(rows) * (seed.ndim == 0)
    top_p = nudged(top_p, nudge, logits.device)
    kept = reference.sampling_distribution(logits, top_p=top_p, **filters) > 0
    left = reference.sampling_distribution(logits, top_p=(top_p != 0).double(), **filters)

    ids = torch.zeros(rows, dtype=torch.int64, device=logits.device)
    waiting, index, path = kept.any(-1), first_pick, ids
    while waiting.any():
        ends = left.cumsum(-1)
        share = (philox(seed, offset, subsequence, index) + nudge).clamp(0, 1 - 1e-12)
        picks = (ends <= share[..., None] * ends[..., -1:]).sum(-1, keepdim=True)
        ids = torch.where(waiting, picks[..., 0], ids)
        path = path + ids * waiting
        waiting &= ~kept.gather(-1, ids[..., None])[..., 0]
        left, index = left * (logits > logits.gather(-1, ids[..., None])), index + 1
    return ids, path


def assert_exact_draws(ids, logits, seed, offset=0, **filters):
    """Returns the share of the rows whose token rounding cannot have changed."""
    # Equal weights have no error, and a million of them are each narrower than the usual margin.
    margin = MARGIN if logits.unique().numel() > 1 else MARGIN / 100
    low, high = (replay(logits, seed, offset, nudge, **filters) for nudge in (-margin, margin))
    certain = (low[0] == high[0]) & (low[1] == high[1])
    assert ids.dtype == torch.int64
    torch.testing.assert_close(ids[certain], low[0][certain])
    top_p = nudged(filters.pop("top_p", 1.0), MARGIN, ids.device)
    chance = reference.sampling_distribution(logits, top_p=top_p, **filters)
    assert torch.where(
        chance.any(-1), chance.gather(-1, ids[..., None])[..., 0] > 0, ids == 0
    ).all()
    return certain.double().mean().item()


def fits(ids, chance):
    """Whether draws pass a chi-squared test at 1e-6, with rare tokens pooled, and are possible."""
    counts = torch.bincount(ids.cpu().flatten(), minlength=len(chance)).double()
    expected = chance.cpu().double() * ids.numel()
    if counts[expected == 0].any():
        return False
    order = expected.argsort(descending=True)[: int((expected > 0).sum())]
    pools = ((expected[order].cumsum(0) - expected[order]) // 100).unique(return_inverse=True)[1]
    counts, expected = (torch.bincount(pools, values[order]) for values in (counts, expected))
    if len(counts) == 1:
        return True
    statistic = ((counts - expected) ** 2 / expected).sum()
    freedom = torch.tensor(len(counts) - 1.0, dtype=torch.float64)
    return bool(torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-6)
