"""Bad arguments, and bad values inside the tensors that describe the sequences."""

import re

import pytest
import torch

import spotweld
from arguments import blank_like, clone, tensor_names
from attention_calls import (
    DECODE,
    batched,
    by_token,
    each_form,
    every_kernel,
    left_padded,
    packed,
    paged,
    paged_fp8,
    run,
)
from helpers import assert_nothing_written_around, assert_same_bits, framed, raises_fault, raw

pytestmark = pytest.mark.one_cpu_backend
forms_with_every_tensor = each_form(left_padded, packed, paged_fp8)


def good_call(form, device):
    return form(DECODE.sequences(device, (20, 40)), sinks=torch.zeros(4, device=device))


def operator_of(call):
    return "paged_attention" if "k_cache" in call else "attention"


def assert_refused(call, changes, message):
    """Whether the call makes its outputs or is given them, which it must then leave alone."""
    buffers = blank_like(run(call))
    before = clone(buffers)
    for out in (None, buffers):
        with pytest.raises(ValueError, match=f"^{operator_of(call)}: {message}.* must be .+, got"):
            run(call | {"out": out} | changes)
    assert_same_bits(buffers, before)


@forms_with_every_tensor
def test_each_tensor_must_have_its_type_dtype_rank_and_device(form, default_device):
    call = good_call(form, default_device)
    for name in tensor_names(call):
        tensor = call[name]
        assert_refused(call, {name: [1.0]}, name)
        assert_refused(call, {name: raw(tensor).double()}, f"{name} dtype")
        assert_refused(call, {name: torch.stack([raw(tensor)] * 2).view(tensor.dtype)}, name)
        if name != "q":
            assert_refused(call, {name: tensor.to("meta")}, f"{name} device")
    assert_refused(call, {"q": call["q"].flatten()}, "q shape")


@pytest.mark.parametrize(
    ("form", "name", "change", "message"),
    [
        (batched, "k", lambda k: k.half(), "k dtype"),
        (batched, "v", lambda v: v.float(), "v dtype"),
        (batched, "k", lambda k: k[:1], "k shape"),
        (batched, "v", lambda v: v[:, 1:], "v shape"),
        (batched, "k", lambda k: k[..., :32], "k head size"),
        (batched, "q", lambda q: q[:, :, :3], "q heads"),
        (batched, "q", lambda q: q.repeat(1, 1, 1, 9), "q head size"),
        (batched, "v", lambda v: v[..., :0], "v head size"),
        (batched, "sinks", lambda sinks: sinks[:2], "sinks shape"),
        (batched, "key_lengths", lambda lengths: lengths[:1], "key_lengths shape"),
        (packed, "cu_seqlens_k", lambda _: None, "cu_seqlens_q and cu_seqlens_k"),
        (packed, "cu_seqlens_k", lambda offsets: offsets[:2], "cu_seqlens_k shape"),
        (packed, "cu_seqlens_q", lambda offsets: offsets[:0], "cu_seqlens_q shape"),
        (paged, "k_cache", lambda cache: cache.half(), "k_cache dtype"),
        (paged, "k_cache", lambda cache: cache.to(torch.float8_e5m2), "k_cache dtype"),
        (paged, "v_cache", lambda cache: cache.to(torch.float8_e4m3fn), "v_cache dtype"),
        (paged, "v_cache", lambda cache: cache[1:], "v_cache shape"),
        (paged, "k_cache", lambda cache: cache[:, :0], "k_cache shape"),
        (paged, "seq_lens", lambda lengths: lengths[:1], "seq_lens shape"),
        (paged, "cu_seqlens_q", lambda _: None, "block_table shape"),
        (paged_fp8, "k_scale", lambda scale: scale.repeat(2), "k_scale shape"),
        (paged_fp8, "k_scale", lambda scale: scale.bfloat16(), "k_scale dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors_that_do_not_match(form, name, change, message, default_device):
    call = good_call(form, default_device)
    assert_refused(call, {name: change(call[name])}, message)


@each_form(batched, paged_fp8)
def test_options_out_of_range(form, default_device):
    call = good_call(form, default_device)
    for name in ["scale", "softcap", *(["k_scale", "v_scale"] if form is paged_fp8 else [])]:
        for value in (0, -1.0, torch.nan, torch.inf, 1e60, "large"):
            assert_refused(call, {name: value}, name)
    for window in (5, (1, 2, 3), (-2, 0), (0, -2), (1.5, 0), (None, 0)):
        assert_refused(call, {"window": window}, "window")


def test_an_unknown_precision():
    assert_refused(good_call(batched, "cpu"), {"precision": "int4"}, "precision")


def test_a_scale_for_a_cache_that_is_not_fp8(default_device):
    call = good_call(paged, default_device)
    assert_refused(call, {"k_scale": 0.5}, "k_scale")
    assert_refused(call, {"v_scale": torch.ones(1, device=default_device)}, "v_scale")


@each_form(batched, paged)
def test_bad_outputs(form, default_device):
    call = good_call(form, default_device)
    out, lse = run(call)
    quantized = spotweld.quantize(out, spotweld.FP8_ROW)
    for changes, message in [
        ({"out": out.float()}, "out dtype"),
        ({"out": out[..., :32]}, "out shape"),
        ({"out": out[:1].expand_as(out)}, "out strides"),
        ({"out": call["q"]}, "out memory"),
        ({"out": (out, lse.half())}, "lse dtype"),
        ({"out": (out, lse[1:])}, "lse shape"),
        ({"out": (out, lse, lse)}, "out"),
        ({"out": (out, lse), "return_lse": False}, "out"),
        ({"out": quantized}, "quant"),
        ({"out": quantized, "quant": spotweld.FP8_ROW}, "out shape"),
    ]:
        assert_refused(call, changes, message)


FAULTS = [
    (paged, "block_table", (1, 3), -1),
    (paged, "block_table", (1, 0), 34),  # The cache has 34 pages.
    (paged_fp8, "block_table", (1, 20), 2**31 - 1),
    (paged, "block_table", (1, 9), 2**32 + 1),
    (paged, "seq_lens", 1, -1),
    (paged, "seq_lens", 1, 2**32 + 5),
    (batched, "key_lengths", 1, 334),
    (batched, "key_lengths", 1, -7),
    (left_padded, "key_starts", 1, -1),
    (left_padded, "key_starts", 1, 2**30),
    (packed, "cu_seqlens_q", 2, 2**30),
    (packed, "cu_seqlens_q", 2, 1),
    (packed, "cu_seqlens_k", 2, 2**32 + 200),
    (packed, "cu_seqlens_k", 2, -5),
    (paged, "cu_seqlens_q", 2, -(2**31)),
]
"""A form, one of its tensors, an element that describes the second sequence, and a bad value."""


def assert_fault(call, message):
    """The outputs have NaN all around them, which must stay. Returns what was written."""
    out = blank_like(call.pop("out"), lambda tensor: framed(tensor, aligned=True))
    with raises_fault(f"^{operator_of(call)}: {message}"):
        run(call | {"out": out})
    result = clone(out)
    for part in out:
        assert part.is_cuda or (raw(part) == -1).all()  # The CPU raises before it writes.
        assert_nothing_written_around(part)
    return result


@every_kernel
@pytest.mark.parametrize(
    ("form", "name", "index", "value"), FAULTS, ids=[f"{f[1]}={f[3]}" for f in FAULTS]
)
def test_a_bad_page_length_or_offset(form, name, index, value, kernel, device):
    call = form(kernel.sequences(device, (190, 333)), causal=True)
    call["out"] = good = run(call)
    if value >= 2**31:
        call[name] = call[name].long()
    call[name][index] = value
    if name == "seq_lens":
        call["block_table"].clamp_(min=0)  # Or a longer sequence would meet a bad page too.
    result = assert_fault(call, rf"{name} must be .*, got {re.escape(str(value))}\b")
    if device.type == "cuda" and name != "cu_seqlens_q":
        first = slice(kernel.queries)
        assert_same_bits([t[first] for t in by_token(result)], [t[first] for t in by_token(good)])


@every_kernel
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_offsets_that_do_not_start_at_zero(kernel, name, device):
    call = packed(kernel.sequences(device))
    call["out"] = run(call)
    call[name][0].fill_(1)
    assert_fault(call, f"{name} must be in order, starting at 0")


@every_kernel
@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
@pytest.mark.parametrize("value", [0, -1, torch.nan, torch.inf])
def test_a_bad_scale_in_a_tensor(kernel, name, value, device):
    call = paged_fp8(kernel.sequences(device))
    call["out"] = run(call)
    call[name] = torch.tensor([1.0, value], device=device)
    assert_fault(call, "k_scale and v_scale must be positive and finite, got .* head 1")
