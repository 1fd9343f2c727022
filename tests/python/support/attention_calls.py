"""Calls of attention and paged_attention, and the check of their results.

A test makes a list of `Sequence`s, and one of the `FORMS` lays them out as a call's arguments.
Whatever that call must not read is NaN, or a page id outside the cache.
"""

from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import spotweld
from checks import FP32_TINY, fp32_summation_error
from helpers import FP32_ROUNDOFF, assert_equal, assert_rounded_once, may_use_amx, raw
from spotweld import reference
from spotweld._core import native

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
NO_PAGE = -1


def has_hopper_kernels(device):
    return device.type == "cuda" and native.export("cuda_backend")(0) == "tuned"


class Sequence(NamedTuple):
    """Each tensor is [tokens, heads, D]."""

    q: Tensor
    k: Tensor
    v: Tensor


def random_sequences(device, lengths, dtype=BF16, heads=4, kv_heads=2, d=64, dv=None, spread=2):
    """`lengths` has a pair (queries, keys) for each sequence.

    Each query is scaled by up to 2^spread either way, so the softmaxes range from flat to peaked.
    """

    def one(queries, keys):
        sharpness = 2 ** (spread * (2 * torch.rand(queries, heads, 1, device=device) - 1))
        q = sharpness * torch.randn(queries, heads, d, device=device)
        k, v = (torch.randn(keys, kv_heads, width, device=device) for width in (d, dv or d))
        return Sequence(q.to(dtype), k.to(dtype), v.to(dtype))

    return [one(*pair) for pair in lengths]


def integers(values, device):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def offsets_of(tensors):
    return integers(accumulate(map(len, tensors), initial=0), tensors[0].device)


def first_seen(sequence, window=None, **_):
    """No query of the sequence sees the keys before this one."""
    queries, keys = len(sequence.q), len(sequence.k)
    left = keys if window is None or window[0] < 0 else window[0]
    return max(keys - queries - left, 0) if queries else keys


def with_unseen_nan(sequences, options):
    def one(sequence):
        k, v, first = sequence.k.clone(), sequence.v.clone(), first_seen(sequence, **options)
        k[:first] = v[:first] = torch.nan
        return Sequence(sequence.q, k, v)

    return [one(sequence) for sequence in sequences]


def batched(sequences, starts=None, **options):
    """All the sequences have as many queries. Their keys begin at `starts`, or else at 0."""
    qs, ks, vs = zip(*with_unseen_nan(sequences, options), strict=True)
    device, begins = qs[0].device, starts or [0] * len(ks)
    ends = [begin + len(k) for begin, k in zip(begins, ks, strict=True)]
    arguments = {"q": torch.stack(qs)}
    for name, parts in {"k": ks, "v": vs}.items():
        arguments[name] = parts[0].new_full((len(ks), max(ends), *parts[0].shape[1:]), torch.nan)
        for row, part, begin, end in zip(arguments[name], parts, begins, ends, strict=True):
            row[begin:end] = part
    if min(ends) < max(ends):
        arguments["key_lengths"] = integers(ends, device)
    if starts:
        arguments["key_starts"] = integers(starts, device)
    return arguments | {"return_lse": True} | options


def left_padded(sequences, **options):
    return batched(sequences, [(5 + 67 * b) % 200 for b in range(len(sequences))], **options)


def packed(sequences, **options):
    qs, ks, vs = zip(*with_unseen_nan(sequences, options), strict=True)
    arguments = {"q": torch.cat(qs), "k": torch.cat(ks), "v": torch.cat(vs)}
    offsets = {"cu_seqlens_q": offsets_of(qs), "cu_seqlens_k": offsets_of(ks)}
    return arguments | offsets | {"return_lse": True} | options


def paged(sequences, page_size=16, cache_dtype=None, **options):
    """The pages are shuffled. Page 0 is unused, and the table has a column to spare.

    If every sequence has one query, the call has no `cu_seqlens_q`. As in the other forms, it is
    not causal unless `options` say so.
    """
    qs, ks, vs = zip(*with_unseen_nan(sequences, options), strict=True)
    device, counts = qs[0].device, [-(-len(k) // page_size) for k in ks]
    table = torch.full((len(ks), max(counts) + 1), NO_PAGE, dtype=torch.int32)
    slots = []
    for b, pages in enumerate((1 + torch.randperm(sum(counts))).split(counts)):
        first = first_seen(sequences[b], **options) // page_size
        table[b, first : len(pages)] = pages[first:]
        slots.append((pages[:, None] * page_size + torch.arange(page_size)).flatten()[: len(ks[b])])

    def cache_of(parts):
        cache = parts[0].new_full((1 + sum(counts), page_size, *parts[0].shape[1:]), torch.nan)
        cache.flatten(0, 1)[torch.cat(slots)] = torch.cat(parts)
        return cache.to(cache_dtype or cache.dtype)

    arguments = {"q": torch.cat(qs), "k_cache": cache_of(ks), "v_cache": cache_of(vs)}
    arguments |= {"block_table": table.to(device), "seq_lens": integers(map(len, ks), device)}
    if any(len(q) != 1 for q in qs):
        arguments["cu_seqlens_q"] = offsets_of(qs)
    return arguments | {"causal": False, "return_lse": True} | options


def paged_fp8(sequences, **options):
    """The keys and values, rounded to E4M3, are the codes."""
    k = sequences[0].k
    scales = {"k_scale": torch.linspace(0.75, 1.5, k.shape[1], device=k.device), "v_scale": 0.625}
    return paged(sequences, cache_dtype=E4M3, **scales | options)


RAGGED_FORMS = [packed, paged, paged_fp8]
"""Those whose sequences may have different numbers of queries."""
FORMS = [batched, left_padded, *RAGGED_FORMS]


class Kernel(NamedTuple):
    """What makes a call reach one of the GPU's kernels."""

    name: str
    queries: int
    dtype: torch.dtype

    def sequences(self, device, keys=(170, 333), **heads):
        lengths = [(self.queries, count) for count in keys]
        return random_sequences(device, lengths, **{"dtype": self.dtype} | heads)


DECODE = Kernel("decode", 3, BF16)
PREFILL = Kernel("prefill", 70, BF16)
PLAIN = Kernel("plain", 20, torch.float32)


def each_form(*forms):
    return pytest.mark.parametrize("form", forms, ids=lambda form: form.__name__)


def each_kernel(*kernels):
    return pytest.mark.parametrize("kernel", kernels, ids=lambda kernel: kernel.name)


every_form, every_kernel = each_form(*FORMS), each_kernel(DECODE, PREFILL, PLAIN)


def call_in(module, arguments):
    return (module.paged_attention if "k_cache" in arguments else module.attention)(**arguments)


run, exact = partial(call_in, spotweld), partial(call_in, reference)


def by_token(result):
    """The result and the LSE of any form, with all the tokens in one dimension."""
    out, lse = result
    return out.flatten(0, -3), lse.flatten(0, -2)


def with_cache(arguments, k_cache, v_cache):
    """Copies the call's cache into these views, and gives the call that reads them."""
    views = {"k_cache": k_cache, "v_cache": v_cache}
    for name, view in views.items():
        raw(view).copy_(raw(arguments[name]))
    return arguments | views


def is_prefill(arguments):
    """For each query, whether its sequence has more than 16."""
    q, offsets = arguments["q"], arguments.get("cu_seqlens_q")
    found = torch.full(q.shape[:-2], q.dim() == 4 and q.shape[1] > 16)
    for start, end in pairwise([] if offsets is None else offsets.tolist()):
        found[start:end] = end - start > 16
    return found


def check(result, arguments, ties_only=False):
    """Compares each element of the result and of the LSE with FP64.

    `ties_only` says that each score equals its row's largest or is too far below it to count. The
    rounding of the scores then changes no weight.
    """
    (out, lse), q = result, arguments["q"]
    k_name, v_name = ("k_cache", "v_cache") if "k_cache" in arguments else ("k", "v")
    k_dtype = arguments[k_name].dtype
    k, v = arguments[k_name].float(), arguments[v_name].float()
    both, exact_lse = exact(arguments | {v_name: torch.cat([v, v.abs()], -1)})
    y, size = both.chunk(2, -1)  # The size is the weighted sum of the values' magnitudes.

    # With magnitudes for q and k, the LSE bounds the sum of the magnitudes of any score's terms.
    magnitudes = {"q": q.abs(), k_name: k.abs(), v_name: v[..., :1], "softcap": None, "sinks": None}
    score_size = exact(arguments | magnitudes)[1].clamp(min=0)
    softcap = arguments.get("softcap") or 0
    score_error = fp32_summation_error(q.shape[-1]) * score_size
    score_error += 8 * FP32_ROUNDOFF * (exact_lse.nan_to_num(neginf=0).abs() + softcap)
    keys = max(arguments["seq_lens"].tolist(), default=0) if k_name != "k" else k.shape[-3]
    sum_error = fp32_summation_error(keys)

    # A weight that is off by a share moves the result by that share of the value and of the result.
    share = sum_error if ties_only else sum_error + score_error[..., None]
    error, smallest_weight = share * (size + y.abs()), FP32_TINY
    if q.is_cuda and q.dtype != torch.float32:
        error += torch.finfo(q.dtype).eps / 2 * size  # The weights are rounded to 16 bits.
        smallest_weight = 2.0**-25
    elif not q.is_cuda and may_use_amx(k_dtype):
        error += torch.finfo(BF16).eps / 2 * size * is_prefill(arguments)[..., None, None]
    # What underflow takes from the weights multiplies values of random sign.
    largest_value = v.nan_to_num().abs().max() if v.numel() else 0
    error += smallest_weight * keys**0.5 * largest_value * (size > 0)

    assert (out.dtype, lse.dtype) == (q.dtype, torch.float32)
    assert_rounded_once(out, y, error)
    empty = exact_lse == -torch.inf
    assert_equal(lse == -torch.inf, empty, "the queries with an LSE of -inf")
    lse_error = score_error + sum_error
    assert_rounded_once(lse.masked_fill(empty, 0), exact_lse.masked_fill(empty, 0), lse_error)


def run_and_check(arguments, **how):
    result = run(arguments)
    check(result, arguments, **how)
    return result


def relative_rms_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def example_call(form, queries, batch, dtype, device):
    """A call with every option, for the table of operators. `batch` may be 0."""
    lengths = [(queries, 30 + b % 3 * 31) for b in range(max(batch, 1))]
    options = {"causal": True, "window": (50, -1), "softcap": 20.0}
    sinks = torch.randn(4, device=device)
    arguments = form(random_sequences(device, lengths, dtype), sinks=sinks, **options)
    by_sequence = {"q", "k", "v", "key_lengths", "key_starts", "block_table", "seq_lens"}
    return arguments | {
        name: arguments[name][:0] for name in by_sequence & set(arguments) if not batch
    }
