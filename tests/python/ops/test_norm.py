"""What the norms promise beyond the table in operators.py."""

import inspect
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import spotweld
from checks import check_norm
from helpers import (
    DTYPES,
    LAYOUTS,
    assert_nothing_written_around,
    assert_same_bits,
    framed,
    raw,
    short_name,
    spread,
)
from spotweld import FP8_GROUP, FP8_ROW, FP8_TENSOR, MXFP8, NVFP4, Quantized, modulated_layernorm
from spotweld import fused_dit_gate_residual_layernorm_gamma_beta as gamma_beta
from spotweld import fused_dit_gate_residual_layernorm_scale_shift as gate_scale_shift
from spotweld import fused_dit_residual_layernorm_scale_shift as scale_shift

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short_name)


@given(
    leading=st.lists(st.integers(1, 4), max_size=4),
    width=st.one_of(st.integers(1, 100), st.integers(1, 80).map(lambda packs: 8 * packs)),
    dtype=st.sampled_from(DTYPES),
    plain=st.booleans(),
    data=st.data(),
)
def test_any_mix_of_terms(device, leading, width, dtype, plain, data):
    def tensor(shape, dtypes):
        values = torch.randn(shape, device=device).to(data.draw(st.sampled_from(dtypes)))
        return values if plain else data.draw(st.sampled_from([torch.clone, *LAYOUTS]))(values)

    def broadcast_shape():
        sizes = [data.draw(st.sampled_from([size, 1])) for size in leading]
        last = sizes[data.draw(st.integers(0, len(sizes))) :]
        is_ambiguous = last[:1] == leading[:1] != [1]
        return (*(sizes if is_ambiguous else last), width)

    arguments = {"x": tensor((*leading, width), [dtype])}
    if data.draw(st.booleans()):
        arguments["residual"] = tensor((*leading, width), [dtype])
    if data.draw(st.booleans()):
        arguments["input_scale"] = torch.randn((), device=device)
    vectors = ["weight", "bias"]
    for name in ("gate", "scale", "shift"):
        if data.draw(st.booleans()):
            arguments[name] = tensor(
                broadcast_shape(), [dtype] if plain else [dtype, torch.float32]
            )
            vectors.append(f"{name}_bias")
    for name in data.draw(st.sets(st.sampled_from(vectors)).map(sorted)):
        arguments[name] = tensor((width,), [dtype, torch.float32])
    check_norm(modulated_layernorm(**arguments), **arguments)


@every_dtype
@pytest.mark.parametrize("width", [3072, 3070])
def test_a_mean_that_dwarfs_the_spread(dtype, width, device):
    x = torch.tensor([1 / 64, -1 / 64], dtype=dtype, device=device).repeat(2, width // 2)
    _, y = modulated_layernorm(x, residual=torch.full_like(x, 1024))
    expected = x.double() / (1 / 64**2 + 1e-6) ** 0.5  # About ±0.998.
    torch.testing.assert_close(y.double(), expected, rtol=4 * torch.finfo(dtype).eps, atol=0)


def test_fp32_rows_far_from_zero_lose_nothing(device):
    x = 1e4 + 1e-2 * torch.randn(4, 5000, device=device)
    check_norm(modulated_layernorm(x), x=x)


@every_dtype
@pytest.mark.parametrize("width", [1, 7, 1368, 3072, 50257])
def test_a_constant_row_gives_the_shift(dtype, width, device):
    x = (1000 * torch.randn(16, 1, device=device)).to(dtype).repeat(1, width)
    scale, shift = torch.randn(2, 16, width, device=device).to(dtype)
    shift[:, ::2] = 0
    inexact = torch.tensor(0.3, device=device)
    _, y = modulated_layernorm(x, input_scale=inexact, scale=scale, shift=shift)
    assert torch.equal(y, shift)


def test_the_statistics_see_the_unrounded_sum(device):
    x, residual = torch.randn(2, 8, 3072, device=device).bfloat16()
    r, y = modulated_layernorm(x, residual=residual)
    from_unrounded = modulated_layernorm(x.float() + residual)[1].bfloat16()
    assert (y != from_unrounded).float().mean() < 0.001
    assert (y != modulated_layernorm(r)[1]).float().mean() > 0.05


@pytest.mark.parametrize("quant", [None, MXFP8], ids=["plain", "mxfp8"])
def test_with_nothing_to_add_the_sum_is_a_copy_of_x(quant, device):
    x = torch.randn(3, 64, device=device)
    copy = modulated_layernorm(x, quant=quant)[0]
    assert copy.data_ptr() != x.data_ptr()
    assert_same_bits(copy, x)
    assert_same_bits(modulated_layernorm(x, out=(None, x))[0], copy)


def test_x_as_its_own_sum_is_not_written(device):
    x = torch.randn(1, 64, device=device).expand(3, 64)  # It would be refused as an output.
    r, y = modulated_layernorm(x, out=(x, None))
    assert r is x
    assert x._version == 0
    assert_same_bits(y, modulated_layernorm(x)[1])


def test_the_norm_cannot_overwrite_x_as_its_own_sum():
    x = torch.randn(3, 64)
    with pytest.raises(ValueError, match="residual_out memory must be apart from out"):
        modulated_layernorm(x, out=(x, x[:]))


@pytest.mark.parametrize("term", ["gate", "scale", "shift"])
def test_a_modulation_that_fits_both_the_batch_and_the_tokens_is_refused(term):
    x, rows = torch.randn(3, 3, 8), torch.randn(3, 8)
    terms = dict.fromkeys(["gate", "scale", "shift"], rows[:, None]) | {term: rows}
    calls = [
        lambda: modulated_layernorm(x, **terms),
        lambda: gate_scale_shift(x, x, **terms),
        *[lambda: spotweld.gated_residual(x, x, rows)] * (term == "gate"),
    ]
    message = rf"{term} shape must be \[3, 1, 8\] .* or \[1, 3, 8\] .*, got \[3, 8\], .* ambiguous"
    for call in calls:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(ValueError, match=r"\[3, 1, 5, 8\] .* or \[1, 3, 5, 8\] .* ambiguous"):
        modulated_layernorm(torch.ones(3, 3, 5, 8), **{term: torch.ones(3, 5, 8)})


@pytest.mark.parametrize(
    ("shape", "rows"), [((2, 3, 8), (3, 8)), ((1, 1, 8), (1, 8)), ((8, 8, 8), (8,))], ids=str
)
def test_a_modulation_with_one_reading_broadcasts(shape, rows):
    x, scale = torch.randn(shape), torch.randn(rows)
    expected = modulated_layernorm(x, scale=scale.expand(shape))
    assert_same_bits(modulated_layernorm(x, scale=scale), expected)


def test_an_overflowing_variance_gives_nan(device):
    x = torch.randn(2, 3072, device=device) * torch.tensor([[1e17], [1e18]], device=device)
    _, y = modulated_layernorm(x)
    assert y[0].std().item() == pytest.approx(1, abs=1e-3)
    assert y[1].isnan().all()


def test_gated_residual_needs_its_terms():
    with pytest.raises(ValueError, match="gated_residual: gate must be a tensor, got NoneType"):
        spotweld.gated_residual(torch.ones(4), torch.ones(4), None)


@every_dtype
@pytest.mark.parametrize("width", [1, 5, 64, 65, 255, 1024, 3071, 4097, 8200, 20001])
def test_contiguous_rows_at_every_alignment_have_the_bits_of_strided_ones(dtype, width, gpu):
    """The rows of a misaligned frame have an odd pitch, so nine of them start at every offset."""
    x, residual, gate, scale, shift = torch.randn(5, 9, width, device=gpu).to(dtype)
    x[4] += 100  # This row needs the second pass.
    weight = torch.randn(width, device=gpu)
    terms = {"residual": residual, "gate": gate, "scale": scale.float(), "shift": shift}
    vectors = {"weight": weight, "gate_bias": weight.to(dtype)}
    expected = modulated_layernorm(spread(x), **terms, **vectors)
    for aligned_vectors in (True, False):
        moved = {name: framed(term, False) for name, term in terms.items()}
        moved |= {name: framed(vector, aligned_vectors) for name, vector in vectors.items()}
        out = (moved["residual"], framed(x, False))
        assert_same_bits(modulated_layernorm(out[1], **moved, out=out), expected)
        for tensor in out:
            assert_nothing_written_around(tensor)
    # With one term, the widest rows still fit in shared memory.
    moved = framed(x, False)
    _, y = modulated_layernorm(moved, scale=framed(terms["scale"], False), out=(None, moved))
    assert_same_bits(y, modulated_layernorm(spread(x), scale=terms["scale"])[1])
    for norm in (spotweld.rmsnorm, spotweld.layernorm):
        assert_same_bits(norm(framed(x, False), weight), norm(spread(x), weight))


def every_output(device):
    """The keywords for a plain output, and for each kind of quantized one."""
    scale = torch.full((1,), 0.0137, device=device)
    yield {}
    yield {"quant": FP8_TENSOR, "quant_scale": scale}
    yield {"quant": NVFP4, "quant_global_scale": 100 * scale}
    for scheme in (FP8_ROW, FP8_GROUP, replace(FP8_GROUP, dtype=torch.float8_e5m2), MXFP8):
        yield {"quant": scheme}


def check_norms_against_strided_rows(x, residual, modulation):
    """Strided rows take the generic kernel. `modulation` has a gate, a scale and a shift."""
    weight = torch.randn(x.shape[-1], device=x.device)
    narrow = weight.to(x.dtype)
    biases = {"gate_bias": weight, "scale_bias": narrow, "shift_bias": weight}
    terms = {"residual": residual, "input_scale": weight[:1], **modulation, **biases}
    norms = [
        partial(spotweld.rmsnorm, weight=narrow),
        partial(spotweld.add_rmsnorm, residual=residual, weight=narrow, weight_offset=1.0),
        partial(spotweld.layernorm, weight=weight, bias=narrow),
        partial(modulated_layernorm, **terms),
        partial(modulated_layernorm, shift=modulation["shift"]),
    ]
    strided = spread(x)
    for output in every_output(x.device):
        for norm in norms:
            assert_same_bits(norm(x, **output), norm(strided, **output))


@every_dtype
@pytest.mark.parametrize("width", [5, 65, 264, 1024, 1288, 3071, 7168, 20001])
def test_every_output_has_the_bits_of_strided_rows(dtype, width, gpu):
    x, residual, gate, scale, shift = torch.randn(5, 9, width, device=gpu).to(dtype)
    x[4] += 100  # This row needs the second pass.
    modulation = {"gate": gate, "scale": scale.float(), "shift": shift}
    check_norms_against_strided_rows(x, residual, modulation)


@pytest.mark.parametrize(
    ("dtype", "shape"), [(torch.bfloat16, (2, 801, 4099)), (torch.float16, (3, 1801, 1031))]
)
def test_many_misaligned_rows_that_share_their_modulation(dtype, shape, gpu):
    """There are enough rows for each CTA to take several."""
    x, residual = torch.randn(2, *shape, device=gpu).to(dtype)
    x[:, ::7] += 100
    gate, scale, shift = torch.randn(shape[0], 1, 3, shape[2], device=gpu).to(dtype).unbind(2)
    modulation = {"gate": gate, "scale": scale.float(), "shift": shift}
    check_norms_against_strided_rows(x, residual, modulation)
    expected = modulated_layernorm(x, residual=residual, **modulation)
    r, y = out = (framed(residual, False), framed(x, False))
    assert_same_bits(modulated_layernorm(y, residual=r, **modulation, out=out), expected)
    for tensor in out:
        assert_nothing_written_around(tensor)


@pytest.mark.parametrize("quant", [None, FP8_GROUP, MXFP8], ids=["plain", "FP8", "MXFP8"])
@pytest.mark.parametrize("width", [32, 1536, 12288])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short_name)
def test_fp32_modulation_gives_the_bits_of_the_same_values_in_16_bits(dtype, width, quant, device):
    x, residual, gate, shift = torch.randn(4, 2, 3, width, device=device).to(dtype)
    terms = {"gate": gate, "scale": torch.randn_like(x[:, :1]), "shift": shift}
    expected = modulated_layernorm(x, residual=residual, **terms, quant=quant)
    for names in (["gate"], ["scale"], list(terms)):
        wide = terms | {name: terms[name].float() for name in names}
        assert_same_bits(modulated_layernorm(x, residual=residual, **wide, quant=quant), expected)


def test_a_view_of_some_columns_is_normalized_in_place(device):
    buffer = torch.randn(4, 6144, device=device).bfloat16()
    before = buffer.clone()
    x = buffer[:, :4096].view(4, 32, 128)
    expected = modulated_layernorm(x.contiguous())[1]
    modulated_layernorm(x, out=(None, x))
    assert_same_bits([x, buffer[:, 4096:]], [expected, before[:, 4096:]])


def test_outputs_may_be_other_columns_of_the_inputs_buffer(device):
    x, residual, r, y = torch.randn(5, 4, 96, device=device).unbind(1)
    expected = modulated_layernorm(x, residual=residual)
    assert_same_bits(modulated_layernorm(x, residual=residual, out=(r, y)), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gate_bias": torch.ones(8)}, "gate must be given along with gate_bias"),
        ({"scale_bias": torch.ones(8)}, "scale must be given along with scale_bias"),
        ({"shift_bias": torch.ones(8)}, "shift must be given along with shift_bias"),
        ({"gate": torch.ones(2, 1)}, r"gate shape must be \[2, 8\] or broadcast"),
        ({"out": torch.ones(2, 8)}, r"out must be a pair \(residual_out, y\), got Tensor"),
        ({"quant": MXFP8, "quant_scale": torch.ones(1)}, "quant_scale dtype must be"),
        ({"quant": NVFP4, "quant_global_scale": torch.ones(2)}, "quant_global_scale shape must be"),
        ({"quant": "nvfp4"}, "quant must be a Scheme, got nvfp4"),
        ({"quant": MXFP8, "out": (None, torch.ones(2, 8))}, "out must be a Quantized, got Tensor"),
        ({"quant_global_scale": torch.ones(1)}, "quant must be given"),
        ({"out": (None, Quantized.empty((2, 8), MXFP8, "cpu"))}, "quant must be given"),
        ({"x": torch.tensor(1.0)}, "x rank must be at least 1, got 0"),
        ({"x": torch.ones([1] * 17)}, "x rank must be at most 16, got 17"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises(ValueError, match=f"^modulated_layernorm: {message}"):
        modulated_layernorm(**{"x": torch.ones(2, 8), **arguments})


class TestFlashInferInterface:
    TAIL = (
        "epsilon=1e-06, use_nvfp4=False, use_mxfp8=False, global_scaling_factor=None, "
        "input_global_scaling_factor=None, residual_out=None, norm_out=None, sf_out=None"
    )
    BIASES = "scale_bias=None, shift_bias=None"

    @staticmethod
    def wan_inputs(device, batch=2, rows=129, width=3072):
        x, residual = torch.randn(2, batch, rows, width, device=device).bfloat16()
        temb = torch.randn(batch, rows, 6, width, device=device).bfloat16()
        slots = [slot.squeeze(2) for slot in temb.chunk(6, dim=2)]
        return x, residual, slots, torch.randn(6, 1, width, device=device)

    @pytest.mark.parametrize(
        ("function", "head"),
        [
            (gamma_beta, "input, residual, gate, gamma, beta, *, gate_bias=None"),
            (gate_scale_shift, f"input, residual, gate, scale, shift, *, gate_bias=None, {BIASES}"),
            (scale_shift, f"input, scale, shift, *, residual=None, {BIASES}"),
        ],
    )
    def test_signature(self, function, head):
        parameters = inspect.signature(function).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        assert str(bare) == f"({head}, {self.TAIL})"

    def test_the_sum_is_one_fused_multiply_add(self, device):
        x, residual, slots, table = self.wan_inputs(device)
        a = torch.tensor([0.37], device=device)
        options = {"gate_bias": table[2], "input_global_scaling_factor": a}
        r, _ = gamma_beta(x, residual, slots[2], table[0, 0], table[1, 0], **options)
        multiplier = (slots[2].float() + table[2]) * a
        assert_same_bits(r, (x.double() * multiplier + residual).float().bfloat16())

    def test_no_bias_is_a_zero_bias(self, device):
        x, residual, slots, table = self.wan_inputs(device, rows=3)
        zeros = dict.fromkeys(["gate_bias", "scale_bias", "shift_bias"], torch.zeros_like(table[0]))
        with_zeros = gate_scale_shift(x, residual, *slots[:3], **zeros)
        assert_same_bits(gate_scale_shift(x, residual, *slots[:3]), with_zeros)

    def test_modulation_in_every_form(self, device):
        x, residual, slots, _ = self.wan_inputs(device, rows=5, width=256)
        per_batch = slots[0][:, :1]
        forms = [
            per_batch,
            per_batch.expand(x.shape),
            per_batch.expand(x.shape).contiguous(),
            slots[1].copy_(per_batch),
            slots[1].flatten(0, 1),
        ]
        expected = gate_scale_shift(x, residual, *[forms[2]] * 3)
        for first in range(len(forms)):
            assert_same_bits(
                gate_scale_shift(x, residual, *(forms * 2)[first : first + 3]), expected
            )

    def test_without_a_residual_the_input_is_copied(self, device):
        x, _, slots, _ = self.wan_inputs(device, rows=3)
        r, y = scale_shift(x, slots[1], slots[0])
        assert r.data_ptr() != x.data_ptr()
        assert_same_bits((r, y), modulated_layernorm(x, scale=slots[1], shift=slots[0]))

    @pytest.mark.parametrize(("rows", "width"), [(1, 3072), (129, 3072), (129, 80), (129, 160)])
    @pytest.mark.parametrize("scheme", [MXFP8, NVFP4], ids=["mxfp8", "nvfp4"])
    def test_quantized_output(self, scheme, rows, width, device):
        x, residual, slots, table = self.wan_inputs(device, rows=rows, width=width)
        g = torch.tensor([120.0], device=device)
        flags = {"use_nvfp4": scheme == NVFP4, "use_mxfp8": scheme == MXFP8}
        for function, arguments in [
            (gamma_beta, (x, residual, slots[2], table[0, 0], table[1, 0])),
            (gate_scale_shift, (x, residual, *slots[:3])),
            (scale_shift, (x, *slots[:2])),
        ]:
            r, y = function(*arguments, global_scaling_factor=g, sf_out=torch.empty(0))
            q = spotweld.reference.quantize(y, scheme, global_scale=g if scheme == NVFP4 else None)
            expected = (r, q.data.view(torch.int32))
            sf_out = torch.empty_like(raw(q.scale))
            result = function(*arguments, global_scaling_factor=g, **flags, sf_out=sf_out)
            assert_same_bits(result, expected)

            buffers = {"sf_out": sf_out.fill_(0xFF), "norm_out": expected[1] * 0}
            result = function(*arguments, global_scaling_factor=g, **flags, **buffers)
            assert result[1] is buffers["norm_out"]
            assert_same_bits((*result, buffers["sf_out"]), (*expected, raw(q.scale)))
            wrapped = Quantized(result[1], buffers["sf_out"], scheme, q.global_scale)
            assert_same_bits(spotweld.dequantize(wrapped), spotweld.dequantize(q))

    @pytest.mark.parametrize("flag", ["use_nvfp4", "use_mxfp8"])
    def test_quantized_output_compiles(self, flag, default_device):
        x, residual, slots, _ = self.wan_inputs(default_device, rows=3, width=128)
        scheme = NVFP4 if flag == "use_nvfp4" else MXFP8
        scales = [raw(Quantized.empty(x.shape, scheme, x.device).scale) for _ in range(2)]
        options = {flag: True, "global_scaling_factor": torch.ones(1, device=x.device)}
        arguments = (x, residual, slots[0].flatten(0, 1), slots[1], slots[2])
        torch.compiler.reset()
        compiled = torch.compile(gate_scale_shift, fullgraph=True, dynamic=True)
        result = compiled(*arguments, **options, sf_out=scales[0])
        assert_same_bits(result, gate_scale_shift(*arguments, **options, sf_out=scales[1]))
        assert_same_bits(*scales)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"use_nvfp4": True, "use_mxfp8": True}, "Cannot use both"),
            ({"gamma": None}, "gamma must be a tensor, got NoneType"),
            ({"use_nvfp4": True}, "global_scaling_factor must be given"),
            (
                {"use_nvfp4": True, "global_scaling_factor": torch.ones(1).bfloat16()},
                "global_scaling_factor dtype must be float32, got bfloat16",
            ),
            (
                {"use_nvfp4": True, "global_scaling_factor": torch.ones(2)},
                r"global_scaling_factor shape must be \[1\], got \[2\]",
            ),
            (
                {"use_mxfp8": True, "norm_out": torch.empty(1, 2, 16)},
                "norm_out dtype must be int32",
            ),
            (
                {"use_mxfp8": True, "norm_out": torch.empty(1, 2, 8, dtype=torch.int32)},
                r"norm_out shape must be \[1, 2, 16\], got \[1, 2, 8\]",
            ),
            (
                {"use_mxfp8": True, "sf_out": torch.empty(512, dtype=torch.uint8)},
                r"sf_out shape must be \[1, 1, 1, 32, 4, 4\], got \[512\]",
            ),
            (
                {"use_mxfp8": True, "sf_out": None},
                r"sf_out must be a uint8 buffer of shape \[1, 1, 1, 32, 4, 4\], got None",
            ),
            (
                {"use_nvfp4": True, "global_scaling_factor": torch.ones(1), "sf_out": None},
                "sf_out must be a uint8 buffer",
            ),
            ({"use_mxfp8": True, "input": torch.ones(2, 6)}, "input shape must be a multiple of 4"),
        ],
    )
    def test_errors(self, options, message):
        x, vector = torch.ones(1, 2, 64).bfloat16(), torch.ones(64)
        arguments = {"input": x, "residual": x, "gate": x, "gamma": vector, "beta": vector}
        arguments["sf_out"] = torch.empty(1, 1, 1, 32, 4, 4, dtype=torch.uint8)
        with pytest.raises(ValueError, match=f"^{gamma_beta.__name__}: {message}"):
            gamma_beta(**arguments | options)
