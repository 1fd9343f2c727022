"""spotweld.nn's norms, against PyTorch's modules."""

import copy
import pickle

import pytest
import torch

import spotweld
from helpers import DTYPES, assert_rounded_once, assert_same_bits, short_name

pytestmark = pytest.mark.usefixtures("_no_grad")
KINDS = pytest.mark.parametrize("kind", ["RMSNorm", "LayerNorm"])
VARIANTS = [
    ("RMSNorm", {}),
    ("RMSNorm", {"eps": 1e-3}),
    ("RMSNorm", {"elementwise_affine": False}),
    ("LayerNorm", {}),
    ("LayerNorm", {"eps": 1e-3}),
    ("LayerNorm", {"bias": False}),
    ("LayerNorm", {"elementwise_affine": False}),
]


def make_pair(kind, **options):
    theirs, ours = (getattr(nn, kind)(200, **options) for nn in (torch.nn, spotweld.nn))
    for parameter in theirs.parameters():
        parameter.normal_()
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


@pytest.mark.parametrize(("kind", "options"), VARIANTS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("size", [1.0, 3e-4], ids=["ordinary", "where eps matters"])
def test_it_computes_what_pytorchs_does(kind, options, dtype, size, default_device):
    theirs, ours = make_pair(kind, device=default_device, dtype=dtype, **options)
    x = (size * torch.randn(3, 5, 200, device=default_device)).to(dtype)
    y = ours(x)
    assert y.dtype == dtype
    torch.testing.assert_close(y, theirs(x))
    expected = theirs.float()(x.float()).double()
    assert_rounded_once(y, expected, 2.0**-20 * expected.abs().max())


@pytest.mark.parametrize(("kind", "options"), VARIANTS, ids=str)
def test_it_has_pytorchs_state_dict_and_is_copied_whole(kind, options):
    theirs, ours = make_pair(kind, **options)
    assert isinstance(ours, type(theirs))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_same_bits(dict(ours.state_dict()), dict(theirs.state_dict()))
    x = torch.randn(3, 200)
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(other) is type(ours)
        assert_same_bits(other(x), ours(x))


@KINDS
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.float16], ids=short_name)
def test_the_weight_may_have_another_dtype(kind, weight_dtype):
    (theirs, ours), x = make_pair(kind, dtype=weight_dtype), torch.randn(3, 200).bfloat16()
    expected = theirs.float()(x.float()).double()
    assert_rounded_once(ours(x), expected, 2.0**-20 * expected.abs().max())


@KINDS
@pytest.mark.parametrize("quant", [spotweld.FP8_GROUP, spotweld.FP8_ROW, spotweld.MXFP8])
def test_fusion_is_exact(kind, quant, default_device):
    norm = make_pair(kind, device=default_device, dtype=torch.bfloat16)[1]
    x, residual = torch.randn(2, 128, 200, device=default_device).bfloat16()
    assert_same_bits(norm(x, quant=quant), spotweld.quantize(norm(x), quant))
    total, y = norm.add_and_normalize(x, residual)
    expected = total, spotweld.quantize(y, quant)
    assert_same_bits(norm.add_and_normalize(x, residual, quant=quant), expected)


@pytest.mark.parametrize(("kind", "options"), VARIANTS, ids=str)
def test_add_and_normalize_takes_the_sum_before_it_is_rounded(kind, options, default_device):
    theirs, ours = make_pair(kind, device=default_device, **options)
    x, residual = torch.randn(2, 7, 200, device=default_device).bfloat16()
    total, y = ours.add_and_normalize(x, residual)
    assert_same_bits(total, x + residual)
    expected = theirs(x.float() + residual.float()).double()
    assert_rounded_once(y, expected, 2.0**-20 * expected.abs().max())


def doubled_by_a_subclass(norm):
    class Doubled(type(norm)):
        def forward(self, x):
            return 2 * super().forward(x)

    norm.__class__ = Doubled


CHANGES = {
    "hook": lambda norm: norm.register_forward_hook(lambda module, inputs, y: 2 * y),
    "pre-hook": lambda norm: norm.register_forward_pre_hook(lambda module, inputs: inputs[0].abs()),
    "wrapper": lambda norm: setattr(norm, "forward", lambda x: 2 * type(norm).forward(norm, x)),
    "subclass": doubled_by_a_subclass,
}


@KINDS
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_add_and_normalize_runs_what_a_call_would(kind, change):
    norm, (x, residual) = make_pair(kind)[1], torch.randn(2, 3, 200)
    change(norm)
    total, y = x + residual, norm(x + residual)
    assert_same_bits(norm.add_and_normalize(x, residual), (total, y))
    q = spotweld.quantize(y, spotweld.FP8_ROW)
    assert_same_bits(norm.add_and_normalize(x, residual, quant=spotweld.FP8_ROW), (total, q))


@KINDS
def test_it_compiles_whole(kind):
    norm, x = make_pair(kind)[1], torch.randn(3, 200)
    torch.compiler.reset()
    assert_same_bits(torch.compile(norm, fullgraph=True, backend="aot_eager")(x), norm(x))


@KINDS
def test_bad_input(kind):
    make = getattr(spotweld.nn, kind)
    with pytest.raises(ValueError, match=rf"{kind}: normalized_shape must be one size, got \[2, 3"):
        make((2, 3))
    with pytest.raises(ValueError, match=f"{kind}: x must be a tensor, got list"):
        make(2)([1.0, 2.0])
    with pytest.raises(ValueError, match="weight shape must be"):
        make(2, elementwise_affine=False)(torch.ones(3))
