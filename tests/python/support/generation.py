"""Compares an accelerated model's `generate` with the stock model's."""

import torch

import spotweld
from spotweld._generation.prompt import CACHE

WITH_DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def fast(model, *inputs, **options):
    """`generate`, which must take our loop."""
    result = model.generate(*inputs, **{"max_new_tokens": 10} | options)
    entry = spotweld.report(model).generate
    assert entry.state == "fused", entry.reason
    return result


def assert_same(stock, ours, *inputs, **options):
    """That both give the same tokens and details. Returns both results."""
    expected = stock.generate(*inputs, **{"max_new_tokens": 10} | options)
    actual = fast(ours, *inputs, **options)
    assert_same_result(actual, expected)
    return expected, actual


def assert_same_result(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected)
        return
    assert actual.keys() == expected.keys()
    for name in expected.keys() - {CACHE}:
        torch.testing.assert_close(actual[name], expected[name], atol=1e-4, rtol=1e-4)


def assert_same_cache(actual, expected, mask=None):
    """Leaves out the tokens that `mask` hides, which no query will see."""
    assert type(actual) is type(expected)
    assert actual.get_seq_length() == expected.get_seq_length()
    for ours, theirs in zip(actual.layers, expected.layers, strict=True):
        assert type(ours) is type(theirs)
        assert ours.keys.shape == theirs.keys.shape
        seen = torch.ones(len(ours.keys), ours.get_seq_length(), dtype=torch.bool)
        if mask is not None:
            seen[:, : mask.shape[1]] = mask
        seen = seen[:, -ours.keys.shape[2] :]
        for a, b in ((ours.keys, theirs.keys), (ours.values, theirs.values)):
            assert a.isfinite().all()
            torch.testing.assert_close(
                a.transpose(1, 2)[seen], b.transpose(1, 2)[seen], atol=1e-4, rtol=1e-4
            )


class Recording:
    """A streamer that keeps what it gets, and None for the end."""

    def __init__(self):
        self.calls = []

    def put(self, tokens):
        assert tokens.is_cpu
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append(None)
