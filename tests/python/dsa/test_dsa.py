"""The latent cache's bytes and values, on every back end."""

import struct
from itertools import product

import pytest
import torch

from arguments import clone, map_inputs, tensor_names
from caches import (
    EXTRA_BYTES,
    blank_cache,
    check_gather,
    check_write,
    gather_arguments,
    write_arguments,
)
from helpers import DTYPES, LAYOUTS, assert_same_bits, raises_fault, raw, short_name, spread
from spotweld import reference
from spotweld.dsa import latent_gather, latent_write

every_layout = pytest.mark.parametrize("layout", EXTRA_BYTES)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short_name)


def entry_of(values, size, device, width=512, **options):
    """The entry of one token whose normalized latent is `values`, then zeros."""
    weight = torch.zeros(width, device=device)
    weight[: len(values)] = torch.tensor(values)
    kv = torch.ones(1, width, dtype=torch.bfloat16, device=device)
    slots = torch.tensor([7], device=device)
    cache = latent_write(kv, weight, blank_cache(size, device), slots, eps=0, **options)
    return bytes(cache[1, 2].tolist())


@every_layout
@every_dtype
def test_accurate_at_every_width(layout, dtype, device):
    ragged = [] if layout == "tiled" else [1, 7, 264, 520, 1368, 4097]
    for width in [128, 384, 512, 1024, 3584, *ragged]:
        arguments = write_arguments(layout, (2, 3, width), device, dtype)
        check_write(latent_write, arguments)
        read = gather_arguments(arguments)
        for with_rope in {False, read["with_rope"]}:
            result = latent_gather(**{**read, "with_rope": with_rope}, dtype=dtype)
            assert result.dtype == dtype
            check_gather(result, **{**read, "with_rope": with_rope})


@every_layout
def test_every_form_of_each_argument(layout, device):
    arguments = write_arguments(layout, (7, 512), device)
    forms = [
        {"weight": None},
        {"weight": arguments["weight"].float() / 3},
        {"rope": None},
        {"slots": arguments["slots"].int()},
        {"cache": arguments["cache"].view(torch.float8_e4m3fn)},
        {"cache": arguments["cache"].flatten(0, 1)},
    ]
    if layout != "tiled":
        forms.append({"scale": torch.tensor(0.003, device=device)})
    for form in forms:
        call = clone(arguments | form)
        check_write(latent_write, call)
        check_gather(latent_gather(**gather_arguments(call)), **gather_arguments(call))


@every_layout
@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 1, 3), (2, 3, 2, 2, 3)], ids=str)
def test_any_rank_and_no_tokens(layout, leading, device):
    arguments = map_inputs(write_arguments(layout, (*leading, 128), device), spread)
    check_write(latent_write, arguments)
    check_gather(latent_gather(**gather_arguments(arguments)), **gather_arguments(arguments))


def test_codes_round_to_even_and_saturate(device):
    values = [1, 17, 19, 470, 2**-9, 2**-10, -torch.inf, torch.nan]
    assert entry_of(values, 512, device) == bytes.fromhex("38 58 5a 7e 01 00 fe 7f") + bytes(504)
    assert entry_of([1, -1, 300], 512, device, scale=0.5)[:3] == bytes.fromhex("40 c0 7e")


def test_nothing_rounds_between_the_norm_and_the_code(device):
    assert entry_of([17.01], 512, device)[0] == 0x59  # In bfloat16 it is 17, and goes to 0x58.


def test_a_number_multiplies_and_a_tensor_divides(device):
    # The quotient is 25, a tie. The FP32 reciprocal of 7 is too large, and breaks it upward.
    assert entry_of([175], 512, device, scale=torch.tensor([7.0], device=device))[0] == 0x5C
    assert entry_of([175], 512, device, scale=7.0)[0] == 0x5D


STORED_LATENT = [336, -1.5, *[0] * 254, 450, 3, *[0] * 126, -0.875, 2**-18]
STORED_ROPE = [1, -2.5, *[0] * 61, 1000]
STORED = {
    (512, 2.0): "72b4" + "00" * 254 + "763c" + "00" * 126 + "ae00" + "00" * 126,
    (576, 2.0): "72b4" + "00" * 254 + "763c" + "00" * 126 + "ae00" + "00" * 126
    + "30ba" + "00" * 61 + "7e",
    (656, 1.0): "7abc" + "00" * 254 + "763c" + "00" * 126 + "fe01" + "00" * 126
    + struct.pack("<4f", 1, 2**-13, 2, 2**-9).hex()
    + "803f20c0" + "0000" * 61 + "7a44",
}  # fmt: skip
"""By entry size and scale. Caches outlive releases, so these bytes must never change."""


@pytest.mark.parametrize(("size", "scale"), STORED)
def test_stored_entries_keep_their_bytes_and_their_meaning(size, scale, device):
    stored = bytes.fromhex(STORED[size, scale])
    rope = torch.tensor([STORED_ROPE], dtype=torch.bfloat16, device=device) if size > 512 else None
    assert entry_of(STORED_LATENT, size, device, scale=scale, rope=rope) == stored

    cache = torch.tensor([list(stored)], dtype=torch.uint8, device=device)
    slot = torch.tensor(0, device=device)
    values = latent_gather(cache, slot, scale=scale, with_rope=size > 512).tolist()
    expected = {0: 320, 1: -1.5, 256: 448, 257: 3, 384: -0.875}
    expected |= {576: {512: 1, 513: -2.5, 575: 896}, 512: {}}.get(
        size, {385: 2**-18, 512: 1, 513: -2.5, 575: 1000}
    )
    assert {column: value for column, value in enumerate(values) if value} == expected


@pytest.mark.parametrize(("size", "zeros"), [(576, 64), (656, 128)])
def test_the_rope_part_is_zeroed_without_rope(size, zeros, device):
    assert entry_of([1], size, device)[-zeros:] == bytes(zeros)


def test_tile_scales_at_every_boundary(device):
    edges = 448 * 2.0 ** torch.arange(-30, 120)
    extremes = torch.tensor([0, 1e-45, 0.0448, 3.4e38, torch.inf, torch.nan])
    maxima = torch.cat([edges, edges.nextafter(2 * edges), edges.nextafter(0 * edges), extremes])
    kv = (maxima[:, None] * torch.linspace(-1, 0.9, 128)).to(device)
    kv[-2:, 1:] = 3
    slots = torch.arange(len(kv), device=device)
    cache = blank_cache(260, device, pages=len(kv))
    check_write(latent_write, {"kv": kv, "weight": None, "cache": cache, "slots": slots, "eps": 0})


@every_layout
def test_only_the_slots_change_and_nan_stays_in_its_own(layout, device):
    arguments = write_arguments(layout, (4, 512), device)
    arguments["kv"][1] = arguments["kv"][3, 5] = torch.nan
    arguments["slots"] = torch.tensor([5, -1, 9, 2], device=device)
    cache = latent_write(**arguments)
    assert (cache.flatten(0, 1) != 0xFF).any(-1).nonzero().flatten().tolist() == [2, 5, 9]
    values = latent_gather(**gather_arguments(arguments))
    assert values[:3].isfinite().all()
    assert not raw(values[1]).any()
    assert values[3, :512].isnan().all()


def test_any_negative_slot_is_padding(device):
    arguments = write_arguments("plain", (4, 512), device)
    for dtype, lowest in ((torch.int64, [-(2**63), -(2**32)]), (torch.int32, [-(2**31), -15])):
        arguments["slots"] = torch.tensor([-1, -2, *lowest], dtype=dtype, device=device)
        assert (latent_write(**arguments) == 0xFF).all()
        assert not raw(latent_gather(**gather_arguments(arguments))).any()


@every_layout
@pytest.mark.parametrize("bad", [10, 2**31, 2**32 + 1, 2**63 - 1])
def test_a_slot_past_the_cache(layout, bad, device):
    arguments = write_arguments(layout, (2, 512), device)
    arguments["slots"] = torch.tensor([9, bad], device=device)
    with raises_fault(f"^latent_write: slots must be below 10, got {bad}"):
        latent_write(**arguments)
    with raises_fault(f"^latent_gather: slots must be below 10, got {bad}"):
        values = latent_gather(**gather_arguments(arguments))
    expected = torch.full_like(arguments["cache"], 0xFF)
    if device.type == "cuda":  # The other token is served.
        latent_write(**arguments | {"cache": expected, "slots": torch.tensor([9, -1]).to(device)})
        assert values[0].isfinite().all()
        assert values[1].isnan().all()
    assert torch.equal(arguments["cache"], expected)


@every_layout
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short_name)
def test_strides_and_alignment_change_no_bit(layout, dtype, device):
    for width in (512, 1280 if layout == "tiled" else 1361):
        arguments = write_arguments(layout, (2, 3, width), device, dtype)
        written = clone(arguments)
        latent_write(**written)
        read = gather_arguments(written)
        values = latent_gather(**read, dtype=dtype)
        for change, name in product(LAYOUTS, tensor_names(arguments)):
            moved = map_inputs(clone(arguments), change, only=name)
            assert torch.equal(latent_write(**moved), written["cache"])
            assert_same_bits(latent_gather(**gather_arguments(moved), dtype=dtype), values)
            assert_gaps_untouched(moved["cache"])
        for change in LAYOUTS:
            out = change(torch.zeros_like(values))
            assert_same_bits(latent_gather(**read, out=out), values)
            assert_gaps_untouched(out)


def assert_gaps_untouched(tensor):
    raw(tensor).fill_(-1)
    assert (tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()) == 0xFF).all()


@every_layout
def test_a_token_does_not_depend_on_its_batch(layout, device):
    tokens = 20001 if device.type == "cuda" else 700  # Enough for a GPU to prefetch ahead.
    arguments = write_arguments(layout, (tokens, 512), device)
    in_parts = clone(arguments)
    check_write(latent_write, arguments)
    values = latent_gather(**gather_arguments(arguments))
    check_gather(values, **gather_arguments(arguments))
    for rows in torch.arange(tokens, device=device).tensor_split([1, 3, 20, 147, 402]):
        part = {k: in_parts[k][rows] for k in ("kv", "rope", "slots") if k in in_parts}
        latent_write(**(in_parts | part))
        assert_same_bits(latent_gather(**gather_arguments(in_parts | part)), values[rows])
    assert torch.equal(in_parts["cache"], arguments["cache"])


@every_layout
@every_dtype
def test_cpu_builds_and_thread_counts_agree(layout, dtype, limit_cpu):
    arguments = write_arguments(layout, (100, 1152), "cpu", dtype)
    expected = latent_write(**clone(arguments))
    for backend, threads in [("baseline", 1), ("avx2", 3), ("avx512", 2)]:
        limit_cpu(backend, threads)
        assert torch.equal(latent_write(**clone(arguments)), expected)


@every_layout
def test_caches_and_latents_past_4_gib(layout, device):
    """The operating system backs only the memory that is touched."""
    arguments = write_arguments(layout, (3, 512), device)
    arguments["slots"] = torch.arange(3, device=device)
    expected = latent_write(**arguments)[0, :3]
    values = latent_gather(**gather_arguments(arguments))
    entry = expected.shape[-1]
    memory = torch.empty(2**32 + 2**20, dtype=torch.uint8, device=device)

    paged = memory[: len(memory) // (64 * entry) * 64 * entry].view(-1, 64, entry)
    last = 64 * len(paged) - 1
    far_pages = memory.as_strided((2, 2, entry), (2**32, 2**10, 1))
    for cache, slots in ((paged, [last, 1, last // 2]), (far_pages, [3, 0, 2])):
        call = arguments | {"cache": cache, "slots": torch.tensor(slots, device=device)}
        latent_write(**call)
        stored = [cache[divmod(slot, cache.shape[1])] for slot in slots]
        assert torch.equal(torch.stack(stored), expected)
        assert_same_bits(latent_gather(**gather_arguments(call)), values)

    far_rows = memory.view(torch.bfloat16).as_strided(values.shape, (2**30, 1))
    assert_same_bits(latent_gather(**gather_arguments(arguments), out=far_rows), values)
    call = clone(arguments) | {"kv": far_rows[:, :512].copy_(arguments["kv"])}
    call["cache"].zero_()
    assert torch.equal(latent_write(**call)[0, :3], expected)


@every_layout
def test_a_round_trip_is_within_half_a_code_of_the_norm(layout, default_device):
    arguments = write_arguments(layout, (1, 512), default_device)
    latent_write(**arguments)
    values = latent_gather(**gather_arguments(arguments), dtype=torch.float32)[:, :512]
    exact = reference.rmsnorm(arguments["kv"], arguments["weight"], arguments["eps"])
    smallest_step = 0.037 * 2**-9  # No tile's scale is larger.
    assert ((values - exact).abs() <= exact.abs() / 16 + smallest_step / 2).all()
