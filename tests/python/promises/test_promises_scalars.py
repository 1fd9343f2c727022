"""Any numeric argument may change between compiled calls, and any may be a NumPy scalar."""

from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import spotweld
from arguments import clone
from helpers import assert_same_bits, compiled, launches_of
from operators import OPERATORS
from row_operators import SAMPLING_NUMBERS
from spotweld import dsa
from spotweld.compat import flashinfer
from video import video_arguments

STEPS = 10  # PyTorch compiles a function eight times at most.
FIRST_VALUES = {"top_k": 8, "k": 8, "seed": 5, "offset": 5, "seq_len": 5, "base": 99.0}


def with_rows(name):
    return lambda device: {name: torch.rand(3, 64, device=device)}


def yarn_tables(seq_len, base, factor, device):
    scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 64}
    return spotweld.precompute_rope_embeddings(seq_len, 8, base, scaling=scaling, device=device)


def rmsnorm_quant(x, scale):
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    flashinfer.rmsnorm_quant(out, x, x[0], scale)
    return out


CALLS = [
    (spotweld.top_k_sampling, with_rows("logits"), "k temperature"),
    (spotweld.top_p_sampling, with_rows("logits"), "p temperature"),
    (flashinfer.top_k_top_p_sampling_from_probs, with_rows("probs"), "top_k top_p seed offset"),
    (rmsnorm_quant, with_rows("x"), "scale"),
    (yarn_tables, lambda device: {"device": device}, "seq_len base factor"),
    (
        flashinfer.fused_qk_rmsnorm_rope,
        lambda device: video_arguments((30,), (1, 1, 1), torch.float32, device),
        "eps base",
    ),
]
"""Functions outside the table of operators, what makes their other arguments, and their numbers."""

every_call = pytest.mark.parametrize(
    ("function", "make", "names"),
    [
        *(pytest.param(*call, id=call[0].__name__) for call in CALLS),
        *(
            pytest.param(
                op.function, partial(op.example, dtype=torch.float32), op.numbers, id=op.name
            )
            for op in OPERATORS
            if op.numbers
        ),
    ],
)


def numbers_at(step, names):
    """Floats that float32 holds exactly, and integers that are multiples of four."""
    first = {name: FIRST_VALUES.get(name, 1 / 16) for name in names.split()}
    return {name: value * (1 + step) for name, value in first.items()}


def run(function, arguments):
    torch.manual_seed(1)
    return function(**clone(arguments))


@every_call
def test_new_numbers_do_not_recompile(function, make, names, default_device):
    arguments, ours = make(default_device), compiled(function, backend="aot_eager")
    for step in range(STEPS):
        arguments |= numbers_at(step, names)
        # The compiler takes a number for a constant until it has seen it change.
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            assert_same_bits(run(ours, arguments), run(function, arguments))


def test_inductor_compiles_once_with_dynamic_shapes(default_device):
    x, function = torch.randn(3, 64, device=default_device), compiled(spotweld.sample, dynamic=True)
    for step in range(STEPS):
        numbers = numbers_at(step, SAMPLING_NUMBERS)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert torch.equal(function(x, **numbers), spotweld.sample(x, **numbers))


@every_call
@pytest.mark.parametrize("mode", ["eager", "beside parameters", "compiled"])
def test_numpy_scalars(function, make, names, mode):
    arguments = make("cpu") | numbers_at(0, names)
    expected = run(function, arguments)
    for name in names.split():
        arguments[name] = (np.int64 if type(arguments[name]) is int else np.float32)(
            arguments[name]
        )
    if mode == "beside parameters":
        first = next(iter(arguments))
        if isinstance(arguments[first], torch.Tensor) and arguments[first].is_floating_point():
            arguments[first] = torch.nn.Parameter(arguments[first])
    torch.manual_seed(1)
    ours = compiled(function, backend="aot_eager") if mode == "compiled" else function
    assert_same_bits(ours(**arguments), expected)


@pytest.mark.parametrize(
    ("dynamic", "values", "outside"),
    [(True, [0.5, 0.5], [False]), (None, [0.5, 0.5, 0.25, 0.125], [False, True])],
)
def test_only_a_float_that_changed_is_kept_out_of_cuda_graphs(dynamic, values, outside):
    def record(graph, inputs):
        nodes = graph.graph.nodes
        seen.extend(n.args[0] for n in nodes if "auto_functionalized" in str(n.target))
        return graph

    @torch._inductor.config.patch({"triton.cudagraphs": True})
    def backend(graph, inputs):
        """Inductor too sets that only after the compiler has traced the Python."""
        return aot_autograd(fw_compiler=record)(graph, inputs)

    seen, function = [], compiled(spotweld.rmsnorm, backend=backend, dynamic=dynamic)
    x, weight = torch.ones(3, 8), torch.ones(8)
    for eps in values:
        assert_same_bits(function(x, weight, eps), spotweld.rmsnorm(x, weight, eps))
    assert [torch.Tag.cudagraph_unsafe in overload.tags for overload in seen] == outside


@pytest.mark.cuda
def test_a_float_that_changes_costs_no_launch_and_is_captured():
    x, weight = torch.randn(3, 64, device="cuda"), torch.ones(64, device="cuda")
    function = compiled(spotweld.rmsnorm, dynamic=True)
    function(x, weight, 0.5)
    assert len(launches_of(lambda: function(x, weight, 0.25))) == 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = function(x, weight, 0.125)
    x.normal_()
    graph.replay()
    assert_same_bits(y, spotweld.rmsnorm(x, weight, 0.125))


@pytest.mark.cuda
@pytest.mark.parametrize("dynamic", [None, True])
def test_reduce_overhead_replays_constants_and_follows_changes(dynamic):
    x, weight = torch.randn(3, 64, device="cuda"), torch.ones(64, device="cuda")
    function = compiled(spotweld.rmsnorm, mode="reduce-overhead", dynamic=dynamic)
    for _ in range(3):
        function(x, weight, 0.5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function(x, weight, 0.5)
        torch.cuda.synchronize()
    assert any("cudaGraphLaunch" in event.name for event in profile.events())
    for eps in (0.25, 1.0, 2.0, 4.0, 0.5):
        assert_same_bits(function(x, weight, eps), spotweld.rmsnorm(x, weight, eps))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: spotweld.softmax(x, 2**70), "softmax: dim must be within 64 bits"),
        (lambda x: spotweld.rmsnorm(x, x[0], 10**400), "rmsnorm: eps must be within 64 bits"),
        (
            lambda x: dsa.latent_gather(x.byte(), x[0].int(), width=2**40),
            "latent_gather: width must be at most the cache entry size, 8, got",
        ),
        (lambda x: dsa.select_tokens(x, x[:, 0].int(), 2**40), "select_tokens: top_k must be"),
        (lambda x: dsa.select_tokens(x, x[:, 0].int(), 2**70), "select_tokens: top_k must be"),
    ],
)
def test_a_huge_number_is_named(call, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        call(torch.ones(3, 8))
