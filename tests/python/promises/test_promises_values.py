"""The row operators are accurate, general, reproducible, exactly fused, and honest about NaN."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import spotweld
from arguments import blank_like, map_inputs, results, rows_of, take_rows, tensor_names
from helpers import (
    DTYPES,
    LAYOUTS,
    assert_same_bits,
    may_use_amx,
    offset,
    raises_fault,
    raw,
    short_name,
    spread,
)
from row_operators import ROW_OPERATORS
from schemes import FUSED_SCHEMES, quant_options
from spotweld import FP8_BLOCK, FP8_GROUP, FP8_ROW, FP8_TENSOR, MXFP8, NVFP4, Quantized

every_operator = pytest.mark.parametrize("op", ROW_OPERATORS, ids=repr)
row_operators = pytest.mark.parametrize(
    "op", [o for o in ROW_OPERATORS if not o.spans_rows], ids=repr
)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short_name)

# Every shape of team and both sides of each kernel's limits, then ragged widths.
WIDTHS = [8, 64, 128, 256, 264, 1368, 1536, 3072, 3584, 5120, 8192, 8200, 16384, 16392, 40000]
WIDTHS += [1, 7, 33, 4097, 50257]


@every_operator
@every_dtype
def test_accurate_at_every_width(op, dtype, device):
    for width in WIDTHS:
        arguments = op.make((2, 3, width), dtype, device)
        op.check(op(arguments), **arguments)


@every_operator
@pytest.mark.parametrize("shape", [(40,), (130, 40), (2, 1, 3, 40), (2, 3, 2, 2, 3, 40)], ids=str)
def test_any_rank(op, shape, device):
    arguments = op.make(shape, torch.bfloat16, device)
    expected = op(arguments)
    op.check(expected, **arguments)
    op.assert_layout_changes_nothing(arguments, op(map_inputs(arguments, spread)), expected)


@every_operator
@pytest.mark.parametrize("shape", [(0, 4096), (2, 0, 64), (0, 3, 64), (3, 0)], ids=str)
def test_empty_input(op, shape, device):
    arguments = op.make(shape, torch.float16, device)
    if op.draws and shape[-1] == 0:
        with pytest.raises(ValueError, match="logits width must be from 1"):
            op(arguments)
        return
    for name, part in zip("qk", results(op(arguments)), strict=False):
        expected = arguments[name].shape if op.has_heads else shape[:-1] if op.draws else shape
        assert part.shape == (arguments["residual"].shape if op.is_matmul else expected)
    assert torch.ones(1, device=device).item() == 1  # No error is pending.


@every_operator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short_name)
def test_alignment_changes_no_bit(op, dtype, device):
    for width in [1, 7, 64, 1368, 3584, 4097, 16384, 50257]:
        arguments = op.make((3, width), dtype, device)
        expected = op(arguments)
        for name in tensor_names(arguments):
            result = op(map_inputs(arguments, offset, only=name))
            op.assert_layout_changes_nothing(arguments, result, expected)
        result = op(arguments, blank_like(expected, offset))
        op.assert_layout_changes_nothing(arguments, result, expected)


@every_operator
@settings(max_examples=40)
@given(
    leading=st.lists(st.integers(1, 5), max_size=4),
    width=st.one_of(st.integers(1, 300), st.integers(1, 150).map(lambda packs: 8 * packs)),
    dtype=st.sampled_from(DTYPES),
    data=st.data(),
)
def test_any_strides_give_the_same_bits(op, device, leading, width, dtype, data):
    layouts = st.sampled_from([lambda tensor: tensor, *LAYOUTS])
    arguments = op.make((*leading, width), dtype, device)
    expected = op(arguments)
    op.check(expected, **arguments)
    moved = map_inputs(arguments, lambda tensor: data.draw(layouts)(tensor))
    result = op(moved, blank_like(expected, data.draw(layouts)))
    op.assert_layout_changes_nothing(arguments, result, expected)


@every_operator
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_gaps_in_an_output_are_left_alone(op, layout, device):
    arguments = op.make((4, 3, 136), torch.bfloat16, device)
    for part in results(op(arguments, blank_like(op(arguments), layout))):
        tensor = raw(part.data if isinstance(part, Quantized) else part)
        tensor.fill_(-1)
        buffer = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        assert (buffer == 0xFF).all()


@row_operators
@pytest.mark.parametrize("width", [72, 1536])
@pytest.mark.one_cpu_backend
def test_a_row_does_not_depend_on_its_batch(op, width, device):
    batch, counts = 4096, [1, 2, 3, 17, 127, 128, 129, 255, 1]
    if op.is_matmul:
        batch, counts = 16, [1, 2, 3, 9, 1]
    arguments = op.make((batch, width), torch.bfloat16, device)
    whole = rows_of(op(arguments))
    assert_same_bits(rows_of(op(arguments)), whole)
    start = 0
    for count in counts:
        rows = slice(batch - start - count, batch - start)
        assert_same_bits(rows_of(op(take_rows(arguments, rows))), [t[rows] for t in whole])
        start += count


@every_operator
@every_dtype
def test_cpu_builds_and_thread_counts_agree(op, dtype, limit_cpu):
    arguments = op.make((37, 2049), dtype, "cpu")
    limit_cpu("avx512", 1)
    best = op(arguments)
    limit_cpu("baseline", 1)
    baseline = op(arguments)
    for backend, threads in [("avx2", 3), ("avx512", 2)]:
        limit_cpu(backend, threads)
        assert_same_bits(op(arguments), best if op.uses_amx and may_use_amx(dtype) else baseline)


@pytest.mark.parametrize("op", [op for op in ROW_OPERATORS if op.takes_quant], ids=repr)
@pytest.mark.parametrize("scheme", FUSED_SCHEMES.values(), ids=FUSED_SCHEMES)
@every_dtype
def test_fused_quantization_is_exact(op, scheme, dtype, device):
    global_scale = torch.tensor([19.0], device=device) if scheme == NVFP4 else None
    for shape in [(2, 129, 160), (3, 3072), (2, 7), (5, 24), (2, 1368), (4097,), (2, 16384)]:
        arguments = op.make(shape, dtype, device)
        *others, plain = results(op(arguments))
        expected = (*others, spotweld.quantize(plain, scheme, global_scale=global_scale))
        fused = {**arguments, "quant": scheme, "quant_global_scale": global_scale}
        assert_same_bits(results(op(fused)), expected)
        buffers = blank_like(expected if others else expected[0], offset)
        assert_same_bits(results(op(fused, buffers)), expected)

        static = spotweld.quantize(plain / 3, scheme, global_scale=global_scale).scale
        expected = spotweld.quantize(plain, scheme, scale=static, global_scale=global_scale)
        assert_same_bits(results(op({**fused, "quant_scale": static}))[-1], expected)


@row_operators
@pytest.mark.parametrize("width", [16, 1000])
def test_nan_stays_in_its_row_and_stays_visible(op, width, device):
    arguments = op.make((5, width), torch.bfloat16, device)
    clean = rows_of(op(arguments))
    first = next(iter(arguments.values()))
    if isinstance(first, Quantized) and first.scale_layout != "swizzled":
        raw(first.data)[2, 5] = 0x7F
    elif isinstance(first, Quantized):
        raw(first.scale)[0, 0, 2, 0, 0] = 0xFF
    else:
        first[2, ..., 5] = torch.nan
    if "mask" in arguments and arguments["mask"].dtype == torch.bool:
        arguments["mask"][2, 5].fill_(True)
    if op.name == "sample":
        with raises_fault("^sample: logits must be free of NaN, got one in row 2"):
            op(arguments)
        return
    result = op(arguments)
    others = [0, 1, 3, 4]
    assert_same_bits([t[others] for t in rows_of(result)], [t[others] for t in clean])
    if op.draws:
        assert (result.ids[2], result.logprob[2].isnan(), result.valid[2]) == (0, True, False)
        return
    for part in results(result)[: 1 if op.has_heads else None]:
        values = spotweld.dequantize(part) if isinstance(part, Quantized) else part
        assert values[2, ..., 5].isnan().all()


@every_operator
def test_offsets_past_32_bits(op, device):
    def far_apart(tensor):
        """Three rows, 2^30 elements apart, of which the operating system backs only the ends."""
        if tensor.ndim < 2 or len(tensor) != 3:
            return tensor
        buffer = torch.empty(2**31 + tensor[0].numel(), dtype=raw(tensor).dtype, device=device)
        view = buffer.as_strided(tensor.shape, (2**30, *tensor[0].contiguous().stride()))
        return view.copy_(raw(tensor)).view(tensor.dtype)

    arguments = op.make((3, 256), torch.float16, device)
    expected = op(arguments)
    for name in tensor_names(arguments):
        assert_same_bits(op(map_inputs(arguments, far_apart, only=name)), expected)
    assert_same_bits(op(arguments, blank_like(expected, far_apart)), expected)


@pytest.mark.cuda
def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB of free GPU memory")
    x = torch.randn(175000, 12288, dtype=torch.float16, device="cuda")
    terms = {"gate": x[:1], "scale": x[1:2], "shift": x[2:3]}
    for quant in (None, NVFP4, MXFP8, FP8_ROW, FP8_GROUP):
        terms |= quant_options(quant, x.device)
        whole = spotweld.modulated_layernorm(x, residual=x, **terms)
        alone = spotweld.modulated_layernorm(x[-1:], residual=x[-1:], **terms)
        assert_same_bits([t[-1:] for t in rows_of(whole)], rows_of(alone))
        del whole
    whole = spotweld.dequantize(spotweld.quantize(x, MXFP8), x.dtype)
    assert_same_bits(whole[-1:], spotweld.dequantize(spotweld.quantize(x[-1:], MXFP8), x.dtype))
    x[-1, -1] = 9  # The largest of the tensor, and of the last block, which is 24 rows high.
    for scheme in (FP8_TENSOR, FP8_ROW, FP8_GROUP, FP8_BLOCK):
        whole, alone = (
            spotweld.dequantize(spotweld.quantize(t, scheme), x.dtype) for t in (x, x[-24:])
        )
        assert_same_bits(whole[-24:], alone)
        del whole
    heads, table = x.view(-1, 96, 128), x[:, :64]
    for call in (
        lambda rows: spotweld.rmsnorm(x[rows], x[0]),
        lambda rows: spotweld.softmax(x[rows], -1, x[0]),
        lambda rows: spotweld.gelu(x[rows]),
        lambda rows: spotweld.sample(
            x[rows], top_p=0.9, seed=x[rows, 0].view(torch.int16).int(), offset=0
        ),
        lambda rows: spotweld.swiglu(x[rows]),
        lambda rows: spotweld.apply_rotary_pos_emb(
            heads[rows], heads[rows, :1], table[rows], table[rows]
        )[0],
    ):
        whole = call(slice(None))
        assert_same_bits(whole[-1:], call(slice(-1, None)))
    del whole
    x.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
