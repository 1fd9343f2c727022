"""`QuantizedLinear`: it is `scaled_mm` of what it holds, whatever is done to the module."""

import copy
import io
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

from helpers import DTYPES, assert_same_bits, column_major, raw, short_name
from spotweld import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    MXFP8,
    Quantized,
    quantize,
    rmsnorm,
    scaled_mm,
)
from spotweld.nn import QuantizedLinear

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
N, K = 192, 272  # Both edges are ragged, and 192 rows under two scales could be taken for 96 each.
SCHEMES = {
    "block": FP8_BLOCK,
    "channel": FP8_ROW,
    "tensor": FP8_TENSOR,
    "exponents": replace(FP8_BLOCK, block=(64, 64), scale_dtype=E8M0),
}
every_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)


def make(device, scheme=FP8_BLOCK, dtype=BF16):
    return QuantizedLinear.from_linear(torch.nn.Linear(K, N, device=device, dtype=dtype), scheme)


def tokens(device, rows=5, dtype=BF16):
    return torch.randn(rows, K, device=device).to(dtype)


def assert_same_layer(actual, expected):
    for name in ("scheme", "input_scheme", "dtype"):
        assert getattr(actual, name) == getattr(expected, name)
    assert_same_bits(actual.state_dict(), expected.state_dict())
    assert all(p.is_contiguous() and not p.requires_grad for p in actual.parameters())
    x = tokens(expected.weight.device)
    assert_same_bits(actual(x), expected(x))


@every_scheme
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_from_linear(scheme, dtype, device):
    linear = torch.nn.Linear(K, N, device=device, dtype=dtype).requires_grad_(False)
    layer = QuantizedLinear.from_linear(linear, scheme)
    assert (layer.in_features, layer.out_features, layer.dtype) == (K, N, dtype)
    assert layer.input_scheme.block == (1, scheme.block[1])
    assert layer.bias.data_ptr() != linear.bias.data_ptr()
    for shape in [(K,), (0, K), (2, 20, K)]:
        x = torch.randn(shape, device=device).to(dtype)
        a, b = quantize(x, layer.input_scheme), quantize(linear.weight, scheme)
        assert_same_bits(layer(x), scaled_mm(a, b, linear.bias, out_dtype=dtype))
    # Each operand is within 2^-4 of its own size.
    assert (layer(x) - linear(x)).norm() < 2**-4 * linear(x).norm()


@pytest.mark.parametrize("scale_dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize(
    ("scheme", "given", "stored"),
    [
        (FP8_BLOCK, (2, 3), (2, 3)),
        (FP8_ROW, (N, 1), (N, 1)),
        (FP8_ROW, (N,), (N, 1)),
        (FP8_TENSOR, (), (1, 1)),
        (FP8_TENSOR, (1,), (1, 1)),
    ],
)
def test_a_checkpoint_is_wrapped_or_loaded_as_it_is(scheme, given, stored, scale_dtype, device):
    codes = torch.randn(N, K, device=device).to(E4M3)
    scale = torch.rand(given, device=device).to(scale_dtype)
    layer = QuantizedLinear.from_quantized(Quantized(codes, scale, scheme))
    assert layer.quantized_weight.data.data_ptr() == codes.data_ptr()
    assert layer.weight_scale_inv.data_ptr() == scale.data_ptr()
    assert (layer.weight_scale_inv.shape, layer.bias, layer.dtype) == (stored, None, BF16)
    x, b = tokens(device), Quantized(codes, scale.view(stored), scheme)
    assert_same_bits(layer(x), scaled_mm(quantize(x, layer.input_scheme), b))

    loaded = QuantizedLinear(K, N, False, device, BF16, scheme=scheme)
    memory = loaded.weight_scale_inv.data_ptr()
    loaded.load_state_dict({"weight": codes, "weight_scale_inv": scale})
    assert loaded.weight_scale_inv.data_ptr() == memory
    assert_same_bits(loaded(x), layer(x))
    loaded.load_state_dict({"weight": codes, "weight_scale_inv": scale}, assign=True)
    assert_same_layer(loaded, layer)


def test_strided_parts_and_bytes_are_stored_as_contiguous_codes(default_device):
    layer = make(default_device, dtype=FP16)
    codes, scale = (
        column_major(raw(layer.quantized_weight.data)),
        column_major(layer.weight_scale_inv),
    )
    wrapped = QuantizedLinear.from_quantized(Quantized(codes, scale, FP8_BLOCK), layer.bias)
    assert_same_layer(wrapped, layer)
    wrapped.load_state_dict({"weight": codes, "weight_scale_inv": scale}, strict=False, assign=True)
    assert_same_layer(wrapped, layer)


def test_takes_quantized_input_and_the_keywords_of_scaled_mm(device):
    layer = make(device, dtype=FP16)
    a = rmsnorm(tokens(device), torch.ones(K, device=device), quant=layer.input_scheme)
    residual = torch.randn(5, N, device=device).half()
    for keywords in [
        {},
        {"activation": "silu", "residual": residual},
        {"activation": "gelu_tanh", "quant": FP8_GROUP},
        {"quant": FP8_TENSOR, "quant_scale": torch.tensor(0.01, device=device)},
    ]:
        expected = scaled_mm(a, layer.quantized_weight, layer.bias, out_dtype=FP16, **keywords)
        assert_same_bits(layer(a, **keywords), expected)
    expected = layer(a, residual=residual)
    assert layer(a, residual=residual, out=residual) is residual
    assert_same_bits(residual, expected)


def test_the_input_scheme_can_be_replaced(default_device):
    layer, x = make(default_device), tokens(default_device)
    layer.input_scheme = replace(FP8_GROUP, power_of_two=True)
    assert_same_bits(layer(x), layer(quantize(x, layer.input_scheme)))


def test_the_output_has_the_dtype_of_a_plain_input(default_device):
    layer = make(default_device)
    assert [layer(tokens(default_device, dtype=dtype)).dtype for dtype in DTYPES] == DTYPES


@every_scheme
@pytest.mark.parametrize("assign", [False, True], ids=["copied", "assigned"])
def test_round_trip_through_safetensors(scheme, assign, default_device, tmp_path):
    model = torch.nn.Sequential(make(default_device, scheme))
    settings = ["0.scheme", "0.input_scheme"] if scheme == SCHEMES["exponents"] else []
    assert list(model.state_dict()) == ["0.weight", "0.weight_scale_inv", "0.bias", *settings]
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors", str(default_device))
    with torch.device("meta" if assign else default_device):
        fresh = torch.nn.Sequential(QuantizedLinear(K, N, dtype=BF16, scheme=scheme))
    fresh.load_state_dict(stored, assign=assign)
    assert_same_layer(fresh[0], model[0])


OWN_SETTINGS = {
    "block": {"scheme": replace(FP8_BLOCK, block=(96, 128))},  # Its scales have the usual shape.
    "width": {"scheme": replace(FP8_BLOCK, block=(64, 32), scale_dtype=E8M0)},
    "codes": {"scheme": replace(FP8_ROW, dtype=torch.float8_e5m2, scale_dtype=BF16)},
    "input": {"input_scheme": replace(FP8_GROUP, power_of_two=True, upper_bound=1.5)},
    "static": {"activation_scale": torch.tensor(0.002)},
}


def make_with(settings, device):
    layer = make("cpu", settings.get("scheme", FP8_BLOCK))
    for name in settings.keys() - {"scheme"}:
        setattr(layer, name, settings[name])
    return layer.to(device)


@pytest.mark.parametrize("settings", OWN_SETTINGS.values(), ids=OWN_SETTINGS)
@pytest.mark.parametrize("assign", [False, True], ids=["copied", "assigned"])
def test_a_state_dict_carries_the_layers_settings(settings, assign, default_device, tmp_path):
    layer, fresh = make_with(settings, default_device), make(default_device)
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "layer.safetensors")
    stored = safetensors.torch.load_file(tmp_path / "layer.safetensors", str(default_device))
    fresh.load_state_dict(stored, assign=assign)
    x = tokens(default_device)
    assert_same_bits(fresh(x), layer(x))
    assert_same_bits(fresh.weight.float(), layer.weight.float())
    assert (fresh.scheme.block, fresh.input_scheme) == (layer.scheme.block, layer.input_scheme)


def test_a_state_dict_without_settings_leaves_the_layers_own():
    layer, fresh = (make_with(OWN_SETTINGS["block"] | OWN_SETTINGS["input"], "cpu") for _ in "12")
    state = {key: value for key, value in layer.state_dict().items() if "scheme" not in key}
    fresh.load_state_dict(state, strict=True)
    assert_same_layer(fresh, layer)


def test_a_static_scale_quantizes_a_plain_input(default_device):
    layer, x = make_with(OWN_SETTINGS["static"], default_device), tokens(default_device)
    a = quantize(x, FP8_TENSOR, scale=torch.tensor(0.002, device=default_device))
    assert_same_bits(layer.bfloat16()(x), scaled_mm(a, layer.quantized_weight, layer.bias))


def test_loading_never_rounds_the_scales(default_device):
    layer, source = make(default_device, replace(FP8_BLOCK, scale_dtype=BF16)), make(default_device)
    for key, tensor in source.state_dict().items():  # As from the shards of a checkpoint.
        layer.load_state_dict({key: tensor}, strict=False)
    assert_same_layer(layer, source)


def test_a_meta_layer_is_given_memory_and_loaded(default_device):
    source = make(default_device)
    layer = make("meta")
    assert layer(tokens("meta")).shape == (5, N)
    layer.to_empty(device=default_device).load_state_dict(source.state_dict())
    assert_same_layer(layer, source)


def test_a_new_layer_gives_zeros(default_device):
    layer = QuantizedLinear(K, N, device=default_device)
    assert layer.dtype == layer.bias.dtype == torch.get_default_dtype()
    assert not layer(tokens(default_device)).any()
    assert repr(layer) == (
        f"QuantizedLinear(in_features={K}, out_features={N}, bias=True, scheme=FP8_BLOCK)"
    )


def test_a_stored_state_dict_opens_whole():
    """The expected values use nothing but the documented format."""
    path = Path(__file__).parents[1] / "data" / "quantized_linear_v1.safetensors"
    stored = safetensors.torch.load_file(path)
    model = torch.nn.ModuleDict(
        {
            "block": QuantizedLinear(132, 130),
            "channel": QuantizedLinear(132, 3, scheme=FP8_ROW),
            "tensor": QuantizedLinear(132, 3, bias=False, scheme=FP8_TENSOR),
        }
    )
    model.load_state_dict(stored)
    for key, tensor in stored.items():
        assert torch.equal(model.state_dict()[key].float(), tensor.float())
    identity = Quantized(torch.eye(132).to(E4M3), torch.ones(1), FP8_TENSOR)
    for name, height, width in [("block", 128, 128), ("channel", 1, 132), ("tensor", 3, 132)]:
        codes, scale = stored[f"{name}.weight"].float(), stored[f"{name}.weight_scale_inv"].float()
        scale = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(codes), :132]
        expected = (codes * scale).T + stored.get(f"{name}.bias", 0)
        torch.testing.assert_close(model[name](identity), expected)


CASTS = {
    "half": (lambda model: model.half(), FP16),
    "float": (lambda model: model.float(), FP32),
    "to": (lambda model: model.to(FP16), FP16),
    "to_tensor": (lambda model: model.to(torch.ones(1)), FP32),
    "type": (lambda model: model.type(FP16), FP16),
    "there_and_back": (lambda model: model.double().bfloat16(), BF16),
}


@pytest.mark.parametrize("scale_dtype", [FP32, BF16, E8M0], ids=short_name)
@pytest.mark.parametrize(("cast", "dtype"), CASTS.values(), ids=CASTS)
def test_a_cast_changes_only_the_bias_and_the_dtype(cast, dtype, scale_dtype):
    layer = make("cpu", replace(FP8_BLOCK, scale_dtype=scale_dtype))
    before = copy.deepcopy(layer)
    cast(torch.nn.Sequential(layer))
    assert_same_layer(
        layer, QuantizedLinear.from_quantized(before.quantized_weight, before.bias.to(dtype))
    )
    assert layer(quantize(tokens("cpu"), FP8_GROUP)).dtype == dtype


@pytest.mark.parametrize("dtype", [None, FP16], ids=short_name)
def test_moves(dtype, default_device):
    layer = make("cpu")
    expected = QuantizedLinear.from_quantized(
        copy.deepcopy(layer).quantized_weight.to(default_device),
        layer.bias.to(default_device, dtype),
    )
    assert_same_layer(layer.to(default_device, dtype), expected)
    layer.to("meta", FP32)
    kinds = [(p.device.type, p.dtype) for p in layer.state_dict().values()]
    assert kinds == [("meta", E4M3), ("meta", FP32), ("meta", FP32)]


def saved_and_loaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@every_scheme
def test_copies(scheme, default_device):
    layer = make(default_device, scheme)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), saved_and_loaded(layer)):
        assert_same_layer(other, layer)
        assert other.quantized_weight.data.data_ptr() != layer.quantized_weight.data.data_ptr()


def test_copies_of_layers_that_share_a_weight_share_it(default_device):
    pair = torch.nn.ModuleList([make("cpu"), make("cpu")])
    pair[1].weight, pair[1].bias = pair[0].weight, pair[0].bias
    pair.to(default_device, FP16)
    for other in (copy.deepcopy(pair), pickle.loads(pickle.dumps(pair)), saved_and_loaded(pair)):
        assert other[0].weight is other[1].weight
        other[0].weight.normal_()
        assert_same_layer(other[1], other[0])
        assert not torch.equal(other[0].weight, pair[0].weight)


def test_forward_works_with_autograd_and_backward_raises(default_device):
    layer, x = make(default_device), tokens(default_device).requires_grad_()
    y = layer(x)
    assert_same_bits(y, layer(x.detach()))
    with pytest.raises(RuntimeError, match="inference only"):
        y.sum().backward()


def test_compiles(default_device):
    up = make(default_device, replace(FP8_BLOCK, scale_dtype=BF16))
    down = QuantizedLinear.from_linear(torch.nn.Linear(N, K, False, default_device, BF16), FP8_ROW)

    def mlp(x):
        return down(up(x, activation="gelu", quant=FP8_GROUP), residual=x)

    compiled = torch.compile(mlp, fullgraph=True, dynamic=True)
    for rows in (5, 40):
        x = tokens(default_device, rows)
        assert_same_bits(compiled(x), mlp(x))


@pytest.mark.parametrize("rows", [5, 200])
@pytest.mark.parametrize("scale_dtype", [FP32, BF16], ids=short_name)
def test_a_cuda_graph_sees_new_inputs_and_loaded_weights(rows, scale_dtype, gpu):
    layer, x = make(gpu), tokens(gpu, rows)
    other = make(gpu, replace(FP8_BLOCK, scale_dtype=scale_dtype))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.copy_(tokens(gpu, rows))
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert_same_bits(y, other(x))
    layer.weight.normal_()
    graph.replay()
    assert_same_bits(y, layer(x))


@pytest.mark.parametrize("settings", [{}, *OWN_SETTINGS.values()], ids=["scales", *OWN_SETTINGS])
def test_what_a_graph_would_not_see_is_not_loaded(settings, default_device):
    layer = make(default_device, replace(FP8_BLOCK, scale_dtype=FP32 if settings else BF16))
    before, other = copy.deepcopy(layer), make_with(settings, default_device)
    x = tokens(default_device)
    if default_device.type == "cuda":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            layer(x)
    else:
        layer._is_captured = True
    with pytest.raises(RuntimeError, match="as it is in a CUDA graph of the layer"):
        layer.load_state_dict(other.state_dict())
    assert_same_layer(layer, before)
    layer.load_state_dict(other.state_dict(), assign=True)
    assert_same_layer(layer, other)


CODES, SCALE = torch.zeros(N, K, dtype=E4M3), torch.ones(2, 3)


def wrap(codes=CODES, scale=SCALE, scheme=FP8_BLOCK, bias=None):
    return QuantizedLinear.from_quantized(Quantized(codes, scale, scheme), bias)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: QuantizedLinear(-1, N), "in_features must be at least 0"),
        (lambda: QuantizedLinear(K, 2.0), "out_features must be an integer"),
        (lambda: QuantizedLinear(K, N, dtype=E4M3), "dtype must be float32, float16 or bfloat16"),
        (lambda: QuantizedLinear(K, N, scheme=MXFP8), "scheme must be an FP8 one, got MXFP8"),
        (lambda: QuantizedLinear(K, N, scheme="block"), "scheme must be a Scheme"),
        (lambda: QuantizedLinear.from_linear(torch.nn.ReLU()), "linear must be an nn.Linear"),
        (lambda: QuantizedLinear.from_linear(torch.nn.Linear(2, 2).to(E4M3)), "weight dtype must"),
        (lambda: QuantizedLinear.from_quantized(CODES), "weight must be a Quantized"),
        (lambda: wrap(CODES.half()), "weight.data dtype must be torch.float8_e4m3fn"),
        (lambda: wrap(CODES[None]), "weight.data rank must be 2"),
        (lambda: wrap(scale=SCALE.T), r"weight.scale shape must be \[2, 3\].* got \[3, 2\]"),
        (lambda: wrap(scale=SCALE.double()), "weight.scale dtype must be"),
        (lambda: wrap(scheme=FP8_ROW), r"weight.scale shape must be \[192, 1\]"),
        (lambda: wrap(bias=torch.ones(K)), r"bias shape must be \[192\]"),
        (lambda: wrap(bias=torch.ones(N).int()), "bias dtype must be"),
        (lambda: wrap()(torch.ones(5, 64)), r"x shape must be \[..., 272\], got \[5, 64\]"),
        (lambda: wrap().to(torch.float8_e4m3fn), "QuantizedLinear: dtype must be"),
        (
            lambda: wrap().double()(quantize(tokens("cpu"), FP8_GROUP)),
            "QuantizedLinear: dtype must be",
        ),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": CODES.bfloat16()}, "weight dtype must be torch.float8_e4m3fn"),
        ({"weight": CODES.to(torch.float8_e5m2)}, "weight dtype must be torch.float8_e4m3fn"),
        ({"weight_scale_inv": torch.ones(N, 1)}, r"weight_scale_inv shape must be \[2, 3\]"),
        ({"weight": CODES[1:]}, r"weight shape must be \[192, 272\]"),
        ({"scheme": torch.ones(3)}, "scheme must be the tensor that state_dict"),
        ({"weight_scale_inv": SCALE.double()}, "weight_scale_inv dtype must be"),
    ],
)
def test_a_state_dict_of_another_format_changes_nothing(change, message):
    layer = make("cpu")
    before = copy.deepcopy(layer)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(make("cpu").state_dict() | change)
    assert_same_layer(layer, before)


def test_a_walk_over_all_linears_leaves_the_quantized_ones():
    layer = wrap()
    assert isinstance(layer, torch.nn.Linear)
    assert QuantizedLinear.from_linear(layer, FP8_ROW) is layer
