"""Whoever reads or writes a `QuantizedLinear`'s weight gets its values, or an error."""

import copy
from dataclasses import replace

import accelerate
import pytest
import safetensors.torch
import torch
from torch.nn import Parameter, functional, init
from torch.nn.utils.parametrize import register_parametrization

import spotweld
from helpers import assert_same_bits
from spotweld import FP8_BLOCK, FP8_ROW, FP8_TENSOR, Quantized, dequantize, quantize
from spotweld.nn import QuantizedLinear, QuantizedWeight

N, K = 192, 272
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
SCHEMES = {
    "block": FP8_BLOCK,
    "channel": FP8_ROW,
    "tensor": FP8_TENSOR,
    "exponents": replace(FP8_BLOCK, block=(64, 64), scale_dtype=torch.float8_e8m0fnu),
}
every_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
every_mode = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])


def make(device="cpu", scheme=FP8_BLOCK, dtype=BF16):
    return QuantizedLinear.from_quantized(
        quantize(torch.randn(N, K, device=device), scheme), dtype=dtype
    )


def values_of(layer, dtype=None):
    return dequantize(layer.quantized_weight, dtype or layer.dtype)


def addresses(layer):
    return layer.quantized_weight.data.data_ptr(), layer.weight_scale_inv.data_ptr()


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


READS = {
    "clone": lambda w: w.detach().clone(),
    "data": lambda w: w.data + 0,
    "dequantize": lambda w: w.dequantize().to(w.dtype),
    "norm": lambda w: w.norm(dim=1),
    "linear": lambda w: functional.linear(w.new_ones(2, K), w),
    "transposed": lambda w: w.new_ones(2, K) @ w.T,
    "a part": lambda w: w[3:9, 5].contiguous(),
    "a part, cast": lambda w: w.t()[7].double(),
    "flat": lambda w: w.reshape(-1)[::7].clone(),
    "rows": lambda w: torch.cat(w.split([N - 2, 2])[::-1]),
    "a copy": lambda w: torch.zeros_like(w).copy_(w),
    "on the host": lambda w: torch.tensor(w.cpu().tolist()),
    "an operator of ours": lambda w: spotweld.linear(w.new_ones(2, K), w),
}


@every_mode
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_gives_the_values(read, mode, default_device):
    layer = make(default_device)
    with mode():
        actual = read(layer.weight)
    assert type(actual) is torch.Tensor
    assert_same_bits(actual, read(values_of(layer)))


@every_scheme
def test_the_weight_has_the_layers_dtype_and_is_its_only_matrix(scheme):
    layer = make(scheme=scheme)
    assert [name for name, _ in layer.named_parameters()] == ["weight"]
    assert isinstance(layer.weight, Parameter)
    assert (layer.weight.dtype, layer.weight.shape) == (BF16, (N, K))
    assert_same_bits(layer.weight.float(), values_of(layer, torch.float32))
    weight = layer.weight
    assert layer.float().weight is weight
    assert_same_bits(torch.tensor(weight.numpy()), values_of(layer, torch.float32))


WRITES = {
    "copy_": lambda w, new: w.copy_(new),
    "data.copy_": lambda w, new: w.data.copy_(new),
    "from the host": lambda w, new: w.detach().copy_(new.cpu().float()),
    "everything": lambda w, new: w.__setitem__(..., new),
    "transposed": lambda w, new: w.data.T.copy_(new.T),
    "flat": lambda w, new: w.view(-1).copy_(new.view(-1)),
    "out": lambda w, new: torch.add(new, 0, out=w),
    "foreach": lambda w, new: torch._foreach_copy_([w[:9], w[9:]], [new[:9], new[9:]]),
}


@every_mode
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_is_quantized_in_place(write, mode, default_device):
    layer, new = make(default_device), 5 * torch.randn(N, K, device=default_device, dtype=BF16)
    before = addresses(layer)
    with mode():
        write(layer.weight, new)
    assert addresses(layer) == before
    assert_same_bits(layer.quantized_weight, quantize(new, FP8_BLOCK))


@every_scheme
@pytest.mark.parametrize("how", ["data", "parameter", "register_parameter"])
def test_an_assignment_is_quantized_and_can_be_undone(how, scheme, default_device):
    layer, new = make(default_device, scheme), torch.randn(N, K, device=default_device, dtype=BF16)
    before = copy.deepcopy(layer.state_dict())

    def assign(values):
        if how == "data":
            layer.weight.data = values
        elif how == "parameter":
            layer.weight = Parameter(values)
        else:
            layer.register_parameter("weight", Parameter(values))

    old = layer.weight.data
    assign(new)
    assert type(layer.weight) is QuantizedWeight
    expected = quantize(new, scheme)
    assert_same_bits(layer.quantized_weight, expected)
    assert_same_bits(layer.weight_scale_inv, expected.scale)
    assign(old)
    assert_same_bits(layer.state_dict(), before)


@pytest.mark.parametrize(
    "initialize", [init.zeros_, init.normal_, init.kaiming_uniform_, init.orthogonal_, init.eye_]
)
def test_an_initializer_sets_the_values(initialize):
    layer, expected = make(dtype=torch.float32), torch.empty(N, K)
    for weight in (layer.weight, expected):
        torch.manual_seed(1)
        initialize(weight)
    assert_same_bits(layer.quantized_weight, quantize(expected, FP8_BLOCK))


def test_a_write_to_a_part_leaves_the_other_blocks(default_device):
    codes, scale = torch.randn(N, K).to(E4M3), torch.rand(2, 3)  # Not as quantize would give them.
    layer = QuantizedLinear.from_quantized(Quantized(codes.clone(), scale.clone(), FP8_BLOCK))
    layer.to(default_device).weight[130, :5] = 1000
    assert error(layer.weight[130, :5], torch.full((5,), 1000, device=default_device)) < 2**-8
    assert_same_bits(layer.quantized_weight.data[:, 128:], codes[:, 128:])
    assert_same_bits(layer.quantized_weight.data[:128], codes[:128])
    assert (layer.weight_scale_inv.cpu() != scale).nonzero().tolist() == [[1, 0]]


@every_scheme
def test_a_weight_comes_back_from_a_copy_of_its_values(scheme, default_device):
    layer, other = make(default_device, scheme), make(default_device, scheme)
    before, backup = copy.deepcopy(layer), layer.weight.clone()
    layer.weight.copy_(other.weight)
    assert_same_bits(layer.state_dict(), other.state_dict())
    layer.weight.copy_(backup)
    assert error(layer.weight, before.weight) < 2**-7  # Each scale has been through bfloat16.


@every_scheme
@pytest.mark.parametrize("how", ["in place", "copied"])
def test_a_change_smaller_than_a_step_between_codes_is_kept(how, scheme, default_device):
    """Rounding to nearest would keep about a third of it."""
    layer = make(default_device, scheme, torch.float32)
    twin, before = copy.deepcopy(layer), layer.weight.clone()
    delta = 0.01 * torch.randn(N, K, device=default_device)
    state = torch.get_rng_state()
    for weight in (layer.weight, twin.weight):
        if how == "in place":
            weight.data += delta
        else:
            weight.copy_(weight + delta)
    kept = ((layer.weight - before) * delta).sum() / delta.square().sum()
    assert 0.95 < kept < 1.05
    assert error(layer.weight, before + delta) < 2**-5
    assert_same_bits(twin.state_dict(), layer.state_dict())
    assert torch.equal(torch.get_rng_state(), state)


CODES = torch.ones(N, K).to(E4M3)
REFUSED = {
    "codes": (lambda layer: layer.weight.copy_(CODES), "must be written with values"),
    "assigned codes": (lambda layer: setattr(layer, "weight", Parameter(CODES)), "with values"),
    "another shape": (lambda layer: setattr(layer.weight, "data", CODES.float().T), "shape must"),
    "nothing": (lambda layer: setattr(layer, "weight", None), "weight must be a tensor"),
    "a parametrization": (
        lambda layer: register_parametrization(layer, "weight", torch.nn.Tanh()),
        "weight must stay in the layer",
    ),
    "bytes": (lambda layer: layer.weight.view(torch.uint8), "must keep its shape and dtype"),
    "t_": (lambda layer: layer.weight.t_(), "must keep its shape and dtype"),
    "chunks": (lambda layer: layer.weight.chunk(2)[0].float(), r"call dequantize\(\) first"),
    "a written chunk": (lambda layer: layer.weight.chunk(2)[0].zero_(), "without their scales"),
    "scales": (lambda layer: setattr(layer, "weight_scale_inv", torch.ones(3).half()), "shape"),
    "accelerate": (
        lambda layer: accelerate.utils.set_module_tensor_to_device(
            layer, "weight", "cpu", CODES.float()
        ),
        "must be rebuilt from its codes",
    ),
}


@pytest.mark.parametrize(("call", "message"), REFUSED.values(), ids=REFUSED)
def test_a_refused_call_changes_nothing(call, message):
    layer = make()
    before = copy.deepcopy(layer)
    with pytest.raises(ValueError, match=message):
        call(layer)
    assert layer.scheme == before.scheme
    assert_same_bits(layer.state_dict(), before.state_dict())


def test_a_plain_tensor_cannot_share_the_memory_of_a_weight():
    plain = torch.nn.Linear(K, N, dtype=BF16).weight
    plain.data = make().weight.data
    with pytest.raises(RuntimeError, match=r"Use weight.dequantize\(\)"):
        plain + 1


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_safetensors_does_not_take_the_codes_for_values():
    with pytest.raises((RuntimeError, ValueError), match="storage"):
        safetensors.torch.save(dict(make().named_parameters()))


@pytest.mark.parametrize("how", ["cpu", "disk"])
def test_an_offloaded_weight_moves_as_codes_and_has_no_values(how, default_device, tmp_path):
    layer, x = make(), torch.randn(2, K, device=default_device, dtype=BF16)
    before = copy.deepcopy(layer).to(default_device)
    if how == "cpu":
        accelerate.cpu_offload(layer, default_device)
    else:
        accelerate.disk_offload(layer, tmp_path, default_device)
    assert_same_bits(layer(x), before(x))
    assert layer.weight.dtype == E4M3
    with pytest.raises(ValueError, match="not sharded or offloaded"):
        layer.weight.data.copy_(torch.randn(N, K))
    accelerate.hooks.remove_hook_from_module(layer, recurse=True)
    assert_same_bits(layer.to(default_device).weight.float(), before.weight.float())


def test_a_layer_made_with_empty_weights_is_loaded():
    source = make()
    with accelerate.init_empty_weights():
        layer = QuantizedLinear(K, N, False, dtype=BF16)
    assert layer.weight.is_meta
    layer.load_state_dict(source.state_dict(), assign=True)
    assert_same_bits(layer.weight.float(), source.weight.float())


def test_the_compiler_and_functional_calls_follow_the_weight():
    layer, other, x = make(), make(), torch.randn(2, K, dtype=BF16)
    for tensors in (other.state_dict(), dict(other.named_parameters())):
        assert_same_bits(torch.func.functional_call(layer, tensors, x), other(x))

    def both(x):
        return layer(x), x @ layer.weight.T

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_same_bits(compiled(x), both(x))
        layer.bfloat16().weight.normal_()
    assert_same_bits(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_a_replaced_scale_buffer_is_refused_until_it_is_assigned():
    layer, x = make(), torch.randn(3, K, dtype=BF16)
    before, larger = layer(x), layer.weight_scale_inv * 4
    accelerate.utils.set_module_tensor_to_device(layer, "weight_scale_inv", "cpu", value=larger)
    for use in (lambda: layer(x), layer.state_dict, layer.float):
        with pytest.raises(ValueError, match="weight_scale_inv must be set by assignment"):
            use()
    layer.weight_scale_inv = larger
    assert_same_bits(layer(x), before * 4)


def test_a_weight_assigned_in_inference_mode_can_be_loaded_outside_it():
    layer, source = make(), make()
    with torch.inference_mode():
        layer.weight.data = torch.randn(N, K, dtype=BF16)
    layer.load_state_dict(source.state_dict())
    assert_same_bits(values_of(layer), values_of(source))
