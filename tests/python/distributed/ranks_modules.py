"""spotweld.nn under PyTorch's parallel styles, against the same module on one rank."""

import copy

import pytest
import torch
from ranks import Calls, gathered, mesh, my_half, parallelize, spread
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import spotweld
from helpers import assert_same_bits
from models import error
from spotweld.nn import LayerNorm, QuantizedLinear, RMSNorm

pytestmark = pytest.mark.usefixtures("_no_grad")
NORMS = pytest.mark.parametrize("kind", [RMSNorm, LayerNorm])
LOCAL = pytest.mark.parametrize("local", [True, False], ids=["local", "dtensor"])
SCHEMES = {"block": spotweld.FP8_BLOCK, "row": spotweld.FP8_ROW, "tensor": spotweld.FP8_TENSOR}
ANY_SCHEME = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
PLACEMENTS = pytest.mark.parametrize(
    ("placement", "collectives"),
    [
        (Replicate(), {}),
        (Shard(0), {}),
        (Shard(1), {}),
        (Shard(2), {"all_gather": 1}),
        (Partial(), {"all_reduce": 1}),
    ],
    ids=str,
)


def make_norm(kind):
    norm = kind(48)
    for parameter in norm.parameters():
        parameter.normal_()
    return norm


def make_linear(scheme, in_features=512, out_features=256):
    """Its blocks' scales are far apart, so that a wrong one shows."""
    linear = torch.nn.Linear(in_features, out_features)
    linear.weight *= (
        torch.logspace(-1, 1, in_features) * torch.logspace(0, 1, out_features)[:, None]
    )
    linear.bias.normal_(std=10)
    layer = QuantizedLinear.from_linear(linear, scheme)
    layer.input_scheme = spotweld.FP8_GROUP  # Half of a row then has the codes that it had.
    return layer


@NORMS
@PLACEMENTS
def test_a_norm_sees_whole_rows(kind, placement, collectives):
    norm, x = make_norm(kind), torch.randn(1, 5, 48)  # The shards are uneven, or empty.
    distributed = spread(x, placement)
    with Calls() as calls:
        y = norm(distributed)
    assert (calls.kernels, calls.collectives) == ({kind.__name__.lower(): 1}, collectives)
    assert y.placements == (Replicate() if collectives else placement,)
    assert_same_bits(y.full_tensor(), norm(x))


@NORMS
@LOCAL
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_sequence_parallel(kind, local, mode):
    norm, x = make_norm(kind), torch.randn(2, 6, 48)
    expected = norm(x)
    parallelize(norm, SequenceParallel(use_local_output=local))
    with Calls() as calls, mode():
        y = norm(my_half(x, 1))
    assert (calls.kernels, calls.collectives) == ({kind.__name__.lower(): 1}, {})
    assert_same_bits(gathered(y), my_half(expected, 1) if local else expected)


@NORMS
def test_partial_sums_are_reduced_before_the_residual_is_added(kind):
    norm, (x, residual) = make_norm(kind), torch.randn(2, 2, 6, 48)
    parts = spread(x, Partial()), spread(residual, Shard(1))
    with Calls() as calls:
        results = norm.add_and_normalize(*parts)
    assert calls.kernels.total() == 1
    assert calls.collectives == {"reduce_scatter": 1}
    assert_same_bits([gathered(y) for y in results], norm.add_and_normalize(x, residual))


@NORMS
def test_what_a_norm_refuses(kind):
    norm, x = make_norm(kind), torch.randn(2, 6, 48)
    with pytest.raises(ValueError, match="quant must be None for a DTensor"):
        norm(spread(x, Shard(1)), quant=spotweld.FP8_ROW)
    with pytest.raises(ValueError, match=r"must be DTensors of one shape, got a DTensor .* Tensor"):
        norm.add_and_normalize(spread(x, Shard(1)), x)
    for narrow in (norm, kind(48, elementwise_affine=False)):
        with pytest.raises(ValueError, match="weight shape must be"):
            narrow(my_half(x, 2))


OPERATORS = {
    "rmsnorm": lambda x: spotweld.rmsnorm(x, torch.ones(48)),
    "weight": lambda x: spotweld.layernorm(torch.ones(48), x[0]),
    "quant": lambda x: spotweld.rmsnorm(x, torch.ones(48), quant=spotweld.FP8_GROUP),
    "softmax": spotweld.softmax,
    "swiglu": spotweld.swiglu,
    "quantize": lambda x: spotweld.quantize(x, spotweld.FP8_ROW),
    "linear": lambda x: spotweld.linear(x, torch.ones(8, 48)),
    "sample": spotweld.sample,
}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_refuses_a_dtensor(name):
    with pytest.raises(ValueError, match="must be a local tensor, got a DTensor"):
        OPERATORS[name](spread(torch.randn(4, 48), Shard(1)))


@ANY_SCHEME
@LOCAL
def test_column_parallel(scheme, local):
    layer, x = make_linear(scheme), torch.randn(2, 6, 512)
    expected = layer(x, activation="silu")
    parallelize(layer, ColwiseParallel(use_local_output=local))
    with Calls() as calls:
        y = layer(x, activation="silu")
    assert calls.kernels == {"quantize": 1, "scaled_mm": 1}
    assert calls.collectives == {}
    assert error(gathered(y), my_half(expected, 2) if local else expected) < 1e-6


@ANY_SCHEME
@LOCAL
@pytest.mark.parametrize("output", [Replicate(), Shard(1)], ids=str)
def test_row_parallel(scheme, local, output):
    layer, x = make_linear(scheme), torch.randn(2, 6, 512)
    expected = layer(x)
    parallelize(layer, RowwiseParallel(output_layouts=output, use_local_output=local))
    with Calls() as calls:
        y = layer(my_half(x, 2))
    assert calls.kernels == {"quantize": 1, "scaled_mm": 1}
    assert calls.collectives == {"reduce_scatter" if output.is_shard() else "all_reduce": 1}
    assert (
        error(gathered(y), my_half(expected, 1) if local and output.is_shard() else expected) < 1e-6
    )


@PLACEMENTS
def test_an_unsharded_layer_takes_a_dtensor(placement, collectives):
    layer, x = make_linear(spotweld.FP8_BLOCK), torch.randn(2, 5, 512)
    distributed = spread(x, placement)
    with Calls() as calls:
        y = layer(distributed)
    assert (calls.kernels["scaled_mm"], calls.collectives) == (1, collectives)
    assert_same_bits(y.full_tensor(), layer(x))


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
def test_a_sharded_layer_is_copied_cast_and_loaded(style):
    layer = parallelize(make_linear(spotweld.FP8_BLOCK), style(input_layouts=Replicate()))
    other, x = copy.deepcopy(layer), torch.randn(3, 512)
    other.weight_scale_inv.zero_()
    other.double().float().load_state_dict(layer.state_dict())
    assert_same_bits(other(x) + 0, layer(x) + 0)  # Adding waits for the collective.


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
def test_a_shard_is_sent_as_codes_and_never_taken_for_values(style):
    layer, x = make_linear(spotweld.FP8_BLOCK), torch.randn(3, 512)
    expected, values = layer(x), layer.weight.clone()
    if mesh().get_rank() == 1:
        layer.weight.zero_()
    parallelize_module(layer, mesh(), style(input_layouts=Replicate(), output_layouts=Replicate()))
    shards = spread(values, layer.weight.placements[0])
    for call in (
        lambda: layer.weight.float(),
        lambda: layer.weight.data.copy_(shards),
        lambda: layer.weight.to_local().mul_(2),
        lambda: setattr(layer, "weight", torch.nn.Parameter(shards)),
    ):
        with pytest.raises(ValueError, match="not sharded or offloaded"):
            call()
    assert error(layer(x), expected) < 1e-6


def test_values_are_broadcast_into_a_weight():
    layer, values = make_linear(spotweld.FP8_BLOCK), torch.randn(256, 512)
    is_trainer = mesh().get_rank() == 0
    torch.distributed.broadcast(values if is_trainer else layer.weight.data, 0)
    if not is_trainer:
        assert_same_bits(layer.quantized_weight, spotweld.quantize(values, spotweld.FP8_BLOCK))
    with pytest.raises(ValueError, match="weight must be sent by broadcast"):
        torch.distributed.all_reduce(layer.weight)


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
def test_a_shard_must_not_cut_a_block(style):
    layer = parallelize(make_linear(spotweld.FP8_BLOCK, 448, 448), style(input_layouts=Replicate()))
    with pytest.raises(ValueError, match=r"whole FP8 blocks of \(128, 128\), got .*224"):
        layer(torch.randn(2, 448))


def test_a_sharded_linear_is_not_copied_without_its_style():
    with pytest.raises(ValueError, match="linear must not be sharded, got a DTensor weight"):
        QuantizedLinear.from_linear(parallelize(torch.nn.Linear(256, 256), RowwiseParallel()))


def test_nothing_is_applied_to_a_partial_sum():
    layer, x = parallelize(make_linear(spotweld.FP8_BLOCK), RowwiseParallel()), torch.randn(2, 256)
    with pytest.raises(ValueError, match="activation must be None for a row-parallel layer"):
        layer(x, activation="gelu")
    with pytest.raises(ValueError, match="residual, quant and out must be None across ranks"):
        layer(x, residual=x)
    with pytest.raises(ValueError, match="x must be a DTensor, as the weight is"):
        layer.forward(x)


def test_a_mesh_may_split_the_batch_too():
    grid = torch.distributed.init_device_mesh("cpu", (mesh().size(), 1))
    layer, x = make_linear(spotweld.FP8_BLOCK), torch.randn(2, 3, 512)
    expected, distribute = layer(x), torch.distributed.tensor.distribute_tensor
    weight = distribute(layer.weight, grid, [Replicate(), Shard(1)], src_data_rank=None)
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    y = layer(distribute(x, grid, [Shard(0), Replicate()]))
    assert y.placements == (Shard(0), Partial())
    assert_same_bits(y.full_tensor(), expected)
