"""The FP8 codes in a state dict are not taken for values, or read with another layer's blocks."""

import io
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp

from helpers import assert_same_bits
from spotweld import FP8_BLOCK, FP8_ROW
from spotweld.nn import QuantizedLinear

pytestmark = pytest.mark.usefixtures("_no_grad")
REFUSAL = "weight must be values for a plain layer"


def plain():
    return torch.nn.Linear(256, 256, dtype=torch.bfloat16)


def quantized(scheme=FP8_BLOCK):
    return QuantizedLinear.from_linear(plain(), scheme)


def saved(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "changed",
    [
        pytest.param(lambda state: {"weight": state["weight"]}, id="filtered"),
        pytest.param(lambda state: {"weight": saved(state)["weight"]}, id="saved"),
        pytest.param(lambda state: {k: v.bfloat16() for k, v in state.items()}, id="cast"),
    ],
)
def test_a_plain_layer_refuses_them(changed):
    with pytest.raises(RuntimeError, match=REFUSAL):
        plain().load_state_dict(changed(quantized().state_dict()), strict=False)


def test_a_plain_layer_takes_fp8_that_has_no_scales():
    layer, state = plain(), plain().to(torch.float8_e4m3fn).state_dict()
    layer.load_state_dict(state)
    assert_same_bits(layer.weight.data, state["weight"].bfloat16())


def test_a_plain_layer_takes_values_with_scales_left_over():
    layer, state = plain(), quantized().state_dict(keep_vars=True)
    for values in (state["weight"], torch.zeros_like(layer.weight)):
        layer.load_state_dict(state | {"weight": values}, strict=False)
        assert_same_bits(layer.weight.data, values.clone())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads_only_with_its_scales(tmp_path):
    source, target = quantized(), quantized()
    dcp.save(source.state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=REFUSAL):
        dcp.load(plain().state_dict(), checkpoint_id=tmp_path)
    dcp.load(target.state_dict(), checkpoint_id=tmp_path)
    assert_same_bits(target.quantized_weight, source.quantized_weight)


def test_scales_of_the_same_shape_for_other_blocks_are_refused():
    layer = quantized(replace(FP8_BLOCK, block=(192, 192)))
    with pytest.raises(RuntimeError, match=r"blocks of \(192, 192\), got those of \(128, 128\)"):
        layer.load_state_dict(saved(quantized().state_dict()))


def test_a_layer_keeps_the_input_scheme_that_it_was_assigned():
    layer, source = quantized(), quantized()
    layer.input_scheme = FP8_ROW
    layer.load_state_dict(source.state_dict())
    assert layer.input_scheme == FP8_ROW
    assert_same_bits(layer.quantized_weight, source.quantized_weight)
