"""spotweld.compat.flashinfer: FlashInfer's paths, signatures and results."""

import inspect
from importlib import import_module

import pytest
import torch

import spotweld
from checks import check_rope
from helpers import (
    DTYPES,
    FP32_ROUNDOFF,
    assert_rounded_once,
    assert_same_bits,
    offset,
    raw,
    short_name,
)
from spotweld.compat import flashinfer
from video import CHANNELS, GRID, video_arguments

ROPE = "positions, query, key, head_size, cos_sin_cache, is_neox=True"
DRAW = "deterministic=True, generator=None, check_nan=False, seed=None, offset=None"
BOTH = f"top_k, top_p, indices=None, filter_apply_order='top_k_first', {DRAW}"
SCALED = "weight, scale, eps=1e-06, enable_pdl=None"
VALID = "return_valid=False"
SIGNATURES = {
    "norm.rmsnorm": "input, weight, eps=1e-06, out=None, enable_pdl=None, backend='auto'",
    "norm.gemma_rmsnorm": "input, weight, eps=1e-06, out=None, enable_pdl=None",
    "norm.fused_add_rmsnorm": "input, residual, weight, eps=1e-06, enable_pdl=None",
    "norm.gemma_fused_add_rmsnorm": "input, residual, weight, eps=1e-06, enable_pdl=None",
    "norm.rmsnorm_quant": f"out, input, {SCALED}",
    "norm.fused_add_rmsnorm_quant": f"out, input, residual, {SCALED}",
    "norm.layernorm": "input, gemma, beta, eps=1e-06",
    "activation.silu_and_mul": "input, out=None, enable_pdl=None",
    "activation.gelu_and_mul": "input, out=None, enable_pdl=None",
    "activation.gelu_tanh_and_mul": "input, out=None, enable_pdl=None",
    "rope.apply_rope_with_cos_sin_cache": ROPE,
    "rope.apply_rope_with_cos_sin_cache_inplace": ROPE,
    "sampling.sampling_from_logits": f"logits, indices=None, {DRAW}",
    "sampling.sampling_from_probs": f"probs, indices=None, {DRAW}, {VALID}",
    "sampling.top_k_top_p_sampling_from_logits": f"logits, {BOTH}, top_k_max=None",
    "sampling.top_k_top_p_sampling_from_probs": f"probs, {BOTH}, {VALID}, top_k_max=None",
    "sampling.softmax": "logits, temperature=None, enable_pdl=None",
    "sampling.top_k_mask_logits": "logits, top_k",
    "sampling.top_k_renorm_probs": "probs, top_k, is_deterministic=False",
    "sampling.top_p_renorm_probs": "probs, top_p, is_deterministic=False",
    "sampling.chain_speculative_sampling": (
        "draft_probs, draft_token_ids, target_probs, maybe_output_accepted_token_num=None, "
        "maybe_output_emitted_draft_token_num=None, deterministic=True, generator=None, "
        "seed=None, offset=None"
    ),
    **{
        f"sampling.{name}_sampling_from_probs": f"probs, {name}, indices=None, {DRAW}, {VALID}"
        for name in ("top_k", "top_p", "min_p")
    },
}


@pytest.mark.parametrize(("path", "signature"), SIGNATURES.items(), ids=SIGNATURES)
def test_paths_and_signatures(path, signature):
    module, name = path.split(".")
    function = getattr(import_module(f"spotweld.compat.flashinfer.{module}"), name)
    assert function is getattr(flashinfer, name)
    parameters = inspect.signature(function).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == signature


def test_the_diffusion_operators_have_three_paths():
    assert len(flashinfer.diffusion_ops.__all__) == 4
    for name in flashinfer.diffusion_ops.__all__:
        function = getattr(flashinfer.diffusion_ops, name)
        assert function is getattr(flashinfer.norm, name) is getattr(flashinfer, name)


@pytest.mark.parametrize(("prefix", "weight_offset"), [("", 0), ("gemma_", 1)])
def test_rmsnorms(prefix, weight_offset, default_device):
    x, residual = torch.randn(2, 5, 3, 64, device=default_device).bfloat16()
    weight = torch.randn(64, device=default_device).bfloat16()
    out = torch.empty_like(x)
    assert getattr(flashinfer, f"{prefix}rmsnorm")(x, weight, 0.1, out, True) is out
    assert_same_bits(out, spotweld.rmsnorm(x, weight, 0.1, weight_offset=weight_offset))
    expected = spotweld.add_rmsnorm(x, residual, weight, 0.1, weight_offset=weight_offset)
    assert getattr(flashinfer, f"{prefix}fused_add_rmsnorm")(x, residual, weight, 0.1) is None
    assert_same_bits((residual, x), expected)


@pytest.mark.parametrize("code", [torch.float8_e4m3fn, torch.float8_e5m2], ids=short_name)
@pytest.mark.parametrize("on_device", [False, True], ids=["number", "tensor"])
def test_rmsnorms_with_fp8_output(code, on_device, default_device):
    def codes_of(y):
        largest = torch.finfo(code).max
        return (y.cpu().float() * (1 / torch.tensor(0.003))).clamp(-largest, largest).to(code)

    x, residual = torch.randn(2, 5, 64, device=default_device).bfloat16()
    weight = torch.randn(64, device=default_device).bfloat16()
    scale = torch.tensor([0.003], device=default_device) if on_device else 0.003
    out = torch.empty_like(x, dtype=code)
    assert flashinfer.rmsnorm_quant(out, x, weight, scale, 0.1) is None
    assert_same_bits(out, codes_of(spotweld.rmsnorm(x, weight, 0.1)))
    r, y = spotweld.add_rmsnorm(x, residual, weight, 0.1)
    before = x.clone()
    assert flashinfer.fused_add_rmsnorm_quant(out, x, residual, weight, scale, 0.1) is None
    assert_same_bits((out, residual, x), (codes_of(y), r, before))


def test_layernorm_and_activations(default_device):
    x = 1e-3 * torch.randn(5, 64, device=default_device).bfloat16()
    gamma, beta = torch.randn(2, 64, device=default_device)
    assert_same_bits(flashinfer.layernorm(x, gamma, beta), spotweld.layernorm(x, gamma, beta, 1e-6))
    x = torch.randn(5, 64, device=default_device)
    out = torch.empty(5, 32, device=default_device)
    for function, expected in [
        (flashinfer.silu_and_mul, spotweld.swiglu(x)),
        (flashinfer.gelu_and_mul, spotweld.geglu(x)),
        (flashinfer.gelu_tanh_and_mul, spotweld.geglu(x, approximate="tanh")),
    ]:
        assert function(x, out) is out
        assert_same_bits((out, function(x)), (expected, expected))


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("tokens", [0, 7])
def test_rope_with_a_cache_on_a_packed_qkv(is_neox, tokens, default_device):
    qkv = torch.randn(tokens, 6 * 64, device=default_device).half()
    query, key, value = qkv.split([4 * 64, 64, 64], -1)
    cos, sin = spotweld.precompute_rope_embeddings(50, 32, device=default_device)
    positions = torch.randint(50, (tokens,), device=default_device)
    heads = query.view(tokens, 4, 64), key.view(tokens, 1, 64)
    rotated = spotweld.apply_rotary_pos_emb(*heads, cos, sin, positions, interleaved=not is_neox)
    expected = [*(t.flatten(1) for t in rotated), value.clone()]
    arguments = (positions, query, key, 64, torch.cat([cos, sin], -1), is_neox)
    assert_same_bits(flashinfer.apply_rope_with_cos_sin_cache(*arguments), expected[:2])
    assert flashinfer.apply_rope_with_cos_sin_cache_inplace(*arguments) is None
    assert_same_bits([query, key, value], expected)
    with pytest.raises(ValueError, match=r"query shape must be \[tokens, heads \* 48\]"):
        flashinfer.apply_rope_with_cos_sin_cache(*arguments[:3], 48, arguments[4])
    with pytest.raises(ValueError, match="cos_sin_cache shape must be"):
        flashinfer.apply_rope_with_cos_sin_cache(*arguments[:4], cos[:, 1:])


YARN = {"factor": 4.0, "low": 3.0, "high": 11.5, "attention_factor": 1.25}


def video_tables(tokens, factor=1.0, low=0.0, high=1.0, attention_factor=1.0):
    angles = []
    for place, channels in zip(
        torch.unravel_index(torch.arange(tokens) % 30, GRID), CHANNELS, strict=True
    ):
        pair = torch.arange(channels // 2, dtype=torch.float64)
        frequency = 10000 ** (-2 * pair / channels)
        slowed = ((pair - low) / (high - low)).clamp(0, 1)
        angles.append(place[:, None] * frequency * (1 - slowed + slowed / factor))
    angle = torch.cat(angles, -1)
    return attention_factor * angle.cos(), attention_factor * angle.sin()


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("interleave", [True, False])
@pytest.mark.parametrize(
    ("tokens", "heads", "normed", "yarn"),
    [
        ((2, 30), (40, 40, 40), True, {}),
        ((600,), (12, 12, 12), True, {}),
        ((60,), (3, 2, 5), True, YARN),
        ((1, 30), (1, 1, 1), True, {}),
        ((30,), (4, 1, 1), False, YARN),
    ],
)
def test_video_rope(dtype, interleave, tokens, heads, normed, yarn, device):
    arguments = video_arguments(tokens, heads, dtype, device)
    q, k, v = arguments["qkv"].unflatten(-1, (-1, 128)).split(heads, -2)
    raw(v)[..., 0] = -2  # A NaN with a payload.
    options = arguments | yarn | {"interleave": interleave, "is_qk_norm": normed}
    result = flashinfer.fused_qk_rmsnorm_rope(**options)
    weights = {name: arguments[name] for name in ("q_weight", "k_weight") if normed}
    cos, sin = (table.to(device) for table in video_tables(tokens[-1], **yarn))
    check_rope(result[:2], q, k, cos, sin, computed_angles=True, interleaved=interleave, **weights)
    assert_same_bits(result[2], v)

    buffers = {
        f"{name}_out": offset(torch.zeros_like(t)) for name, t in zip("qkv", result, strict=True)
    }
    returned = flashinfer.fused_qk_rmsnorm_rope(**options, **buffers)
    assert all(a is b for a, b in zip(returned, buffers.values(), strict=True))
    assert_same_bits(returned, result)
    assert_same_bits(flashinfer.fused_qk_rmsnorm_rope(**options, q_out=q, k_out=k, v_out=v), result)


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("interleave", [True, False])
@pytest.mark.parametrize(
    ("heads", "normed"), [((24, 24, 24), True), ((3, 2, 5), True), ((4, 1, 1), False)]
)
def test_video_rope_with_fp8_output(dtype, interleave, heads, normed, device):
    arguments = video_arguments((2, 30), heads, dtype, device)
    arguments |= {"interleave": interleave, "is_qk_norm": normed}
    fp8 = {"output_fp8": True, "output_quant_scale": 200.0, "v_quant_scale": 0.7}
    result = flashinfer.fused_qk_rmsnorm_rope(**arguments, **fp8)
    wide = {name: arguments[name].float() for name in ("qkv", "q_weight", "k_weight")}
    unrounded = flashinfer.fused_qk_rmsnorm_rope(**arguments | wide)
    for codes, y, multiplier in zip(result, unrounded, (200, 200, 0.7), strict=True):
        assert codes.dtype == torch.float8_e4m3fn
        # The sum of squares has an order for each dtype, which moves a term by a few roundings.
        exact = (y.double() * multiplier).clamp(-448, 448)
        assert_rounded_once(codes, exact, 8 * FP32_ROUNDOFF * multiplier * y.abs().max())
    buffers = {f"{name}_out": offset(t) for name, t in zip("qkv", result, strict=True)}
    for buffer in buffers.values():
        raw(buffer).fill_(0xFF)
    assert_same_bits(flashinfer.fused_qk_rmsnorm_rope(**arguments, **fp8, **buffers), result)


@pytest.mark.parametrize("output_fp8", [False, True])
def test_video_rope_compiles_and_takes_no_tokens(output_fp8, default_device):
    arguments = video_arguments((2, 30), (2, 2, 2), torch.bfloat16, default_device)
    arguments["output_fp8"] = output_fp8
    compiled = torch.compile(flashinfer.fused_qk_rmsnorm_rope, fullgraph=True)
    assert_same_bits(compiled(**arguments), flashinfer.fused_qk_rmsnorm_rope(**arguments))
    empty = flashinfer.fused_qk_rmsnorm_rope(**arguments | {"qkv": arguments["qkv"][0, :0]})
    assert [t.shape for t in empty] == [(0, 2, 128)] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ppw": 4}, r"\[ppf, pph, ppw\] must be .* divides the 30 tokens, got \[2, 3, 4\]"),
        ({"ppf": 0}, r"\[ppf, pph, ppw\] must be positive"),
        ({"num_frame_channels": 42}, "the channel counts must be even, with a sum of head_dim"),
        ({"num_frame_channels": 43, "num_width_channels": 43}, "the channel counts must be even"),
        ({"num_heads_v": 3}, "qkv shape must be .* W = 896"),
        ({"q_weight": torch.ones(128)}, r"q_weight shape must be \[256\], got \[128\]"),
        ({"attention_factor": 2.0}, "attention_factor must be 1 when factor is 1, got 2"),
        ({"output_fp8": True, "v_quant_scale": torch.inf}, "v_quant_scale must be finite"),
        (
            {"output_fp8": True, "q_out": torch.ones(30, 2, 128)},
            "q_out dtype must be float8_e4m3fn",
        ),
        ({"v_out": torch.ones(30, 256)}, r"v_out shape must be \[30, 2, 128\]"),
    ],
)
def test_video_rope_errors_name_the_cause(change, message):
    arguments = video_arguments((30,), (2, 2, 2), torch.float32, "cpu")
    with pytest.raises(ValueError, match=f"^fused_qk_rmsnorm_rope: {message}"):
        flashinfer.fused_qk_rmsnorm_rope(**arguments | change)
