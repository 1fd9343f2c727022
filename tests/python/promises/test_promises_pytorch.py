"""Promises 5 and 8: at home in PyTorch, and ready at once."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import assert_same_bits, compiled, launches_of, raw
from operators import (
    OPERATORS,
    QUANTIZED_MATMULS,
    blank_like,
    clone,
    map_inputs,
    quant_options,
    results,
)
from spotweld import FP8_GROUP, FP8_ROW, FP8_TENSOR, MXFP8, NVFP4, Quantized, gelu, quantize

EVERY = OPERATORS + QUANTIZED_MATMULS
every_operator = pytest.mark.parametrize("op", EVERY, ids=repr)
in_place_operators = pytest.mark.parametrize("op", [o for o in EVERY if o.replaces], ids=repr)
SHAPE = (2, 5, 96)


def tensors_of(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def written(result):
    parts = [(p.data, p.scale) if isinstance(p, Quantized) else p for p in results(result)]
    return tensors_of(parts)


@every_operator
def test_out_is_written_and_returned(op, device):
    arguments = op.make(SHAPE, torch.bfloat16, device)
    expected = op(arguments)
    buffers = blank_like(expected)
    versions = [tensor._version for tensor in written(buffers)]
    result = op(arguments, buffers)
    assert all(a is b for a, b in zip(results(result), results(buffers), strict=True))
    assert_same_bits(result, expected)
    assert all(t._version > before for t, before in zip(written(buffers), versions, strict=True))


@every_operator
def test_inputs_are_not_written(op, device):
    arguments = op.make(SHAPE, torch.bfloat16, device)
    before = clone(tensors_of(arguments))
    op(arguments)
    assert_same_bits(tensors_of(arguments), before)


@every_operator
def test_results_share_no_memory_with_the_inputs(op):
    arguments = op.make(SHAPE, torch.bfloat16, "cpu")
    tensors = [*tensors_of(arguments), *written(op(arguments))]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)


def lazily_negated(tensor):
    """The same values, in memory that holds their opposites."""
    if tensor.dtype != torch.float32:
        return tensor
    return torch.complex(torch.zeros_like(tensor), -tensor).conj().imag


@every_operator
def test_lazily_negated_inputs(op, default_device):
    arguments = op.make(SHAPE, torch.float32, default_device)
    negated = pytree.tree_map_only(torch.Tensor, lazily_negated, arguments)
    assert_same_bits(written(op(negated)), written(op(arguments)))


@pytest.mark.parametrize("compile_it", [False, True], ids=["eager", "compiled"])
def test_a_lazily_negated_view_is_read_but_not_written(compile_it, default_device):
    x = torch.randn(3, 8, device=default_device)
    function = compiled(gelu) if compile_it else gelu
    assert_same_bits(function(lazily_negated(x)), gelu(x))
    with pytest.raises((ValueError, RuntimeError), match="gelu: out must be writable, got a laz"):
        function(x, out=lazily_negated(x))


@in_place_operators
@pytest.mark.parametrize("width", [96, 3072, 4097, 40000])
def test_in_place(op, width, device):
    original = op.make((3, width), torch.bfloat16, device)
    expected = op(original)
    for backward in (False, True):
        arguments = clone(original)
        assert_same_bits(op(arguments, op.in_place(arguments, backward)), expected)


@every_operator
def test_compiles_with_dynamic_shapes(op, default_device):
    function = compiled(op.function, dynamic=True)
    for count, shape in enumerate([(3, 5, 96), (6, 7, 96), (7, 9, 96)]):
        arguments = op.make(shape, torch.bfloat16, default_device)
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            assert_same_bits(function(**arguments), op(arguments))


@every_operator
def test_compiles_with_out(op, default_device):
    arguments = op.make(SHAPE, torch.bfloat16, default_device)
    expected = op(arguments)
    buffers = blank_like(expected)
    if isinstance(buffers, Quantized) and buffers.scheme == MXFP8 and default_device.type == "cpu":
        buffers.scale = raw(buffers.scale)  # Inductor's C++ back end cannot write an E8M0 input.
    compiled(op.function)(**arguments, **op.into(buffers))
    assert_same_bits([*map(raw, written(buffers))], [*map(raw, written(expected))])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiles_with_outputs_cut_from_one_byte_buffer(mode, default_device):
    def both(x, buffer):
        data, scale = buffer[:256].view(2, 128), buffer[256:].view(torch.float32).view(2, 1)
        quantize(x, FP8_ROW, out=Quantized(data, scale, FP8_ROW))
        return buffer

    x = torch.randn(2, 128, device=default_device)
    blank = torch.zeros(264, dtype=torch.uint8, device=default_device)
    with mode():
        assert_same_bits(compiled(both)(x, blank.clone()), both(x, blank.clone()))


@in_place_operators
def test_compiles_in_place(op, default_device):
    arguments = op.make(SHAPE, torch.bfloat16, default_device)
    expected = op(arguments)
    buffers = op.in_place(arguments)
    compiled(op.function)(**arguments, **op.into(buffers))
    assert_same_bits(buffers, expected)


@pytest.mark.parametrize(
    "op", [o for o in EVERY if o.takes_quant or o.name == "scaled_mm"], ids=repr
)
@pytest.mark.parametrize(
    "scheme",
    [MXFP8, NVFP4, FP8_GROUP, FP8_TENSOR],
    ids=["mxfp8", "nvfp4", "fp8_group", "fp8_tensor"],
)
def test_compiles_with_quant(op, scheme, default_device):
    arguments = op.make(SHAPE, torch.bfloat16, default_device) | quant_options(
        scheme, default_device
    )
    assert_same_bits(compiled(op.function, dynamic=True)(**arguments), op(arguments))


@every_operator
@pytest.mark.parametrize("compile_it", [False, True], ids=["eager", "compiled"])
def test_forward_takes_grad_and_backward_raises(op, compile_it, default_device):
    arguments = op.make(SHAPE, torch.float32, default_device)
    expected = op(arguments)
    tracked = [t.requires_grad_() for t in tensors_of(arguments) if t.dtype == torch.float32]
    result = (compiled(op.function) if compile_it else op.function)(**arguments)
    assert_same_bits(result, expected)
    outputs = [tensor for tensor in written(result) if tensor.is_floating_point()]
    if tracked and op.name != "sample":
        output = outputs[0]
        with pytest.raises(RuntimeError, match="inference only"):
            output.backward(torch.zeros_like(raw(output)).view(output.dtype))


@in_place_operators
def test_in_place_leaves_no_stale_history(op, default_device):
    arguments = op.make(SHAPE, torch.float32, default_device)
    for name in op.replaces:
        arguments[name].requires_grad_()
    with pytest.raises(ValueError, match="leaf that requires grad"):
        op(arguments, op.in_place(arguments))
    arguments |= {name: arguments[name] * 2 for name in op.replaces}
    op(arguments, op.in_place(arguments))
    with pytest.raises(RuntimeError, match="inference only"):
        arguments[op.replaces[0]].sum().backward()


@in_place_operators
def test_views_as_out_beside_an_input_that_requires_grad(op, default_device):
    arguments = op.make(SHAPE, torch.float32, default_device)
    expected = op(arguments)
    arguments[op.replaces[-1]].requires_grad_()

    def call(views):
        parts = [
            v[..., : t.shape[-2], :] if op.has_heads else v
            for v, t in zip(views, results(expected), strict=False)
        ]
        return op(arguments, tuple(parts) if op.two_results else parts[0])

    buffer = torch.empty(2, *results(expected)[0].shape, device=default_device)
    for views in (buffer.unbind(), [buffer[0], buffer[1]]):
        assert_same_bits(call(views), expected)
    parameter = torch.nn.Parameter(torch.zeros_like(buffer))
    with pytest.raises(ValueError, match="leaf that requires grad"):
        call([parameter[0], parameter[1]])
    assert not parameter.any()


@pytest.mark.parametrize("compile_it", [False, True], ids=["eager", "compiled"])
def test_backward_through_a_buffer_raises_once_a_slice_of_it_is_written(compile_it):
    def total(x, buffer):
        gelu(x, out=buffer[0])
        return buffer.sum() + x.sum()

    function = compiled(total, backend="aot_eager") if compile_it else total
    loss = function(torch.ones(4, requires_grad=True), torch.zeros(2, 4))
    with pytest.raises(RuntimeError, match="inference only"):
        loss.backward()


def test_compiles_with_an_unbound_view_as_out_beside_an_input_that_requires_grad():
    def both(x, buffer):
        first, second = (2 * buffer).unbind()
        return gelu(x, out=first) + second

    arguments = torch.ones(4, requires_grad=True), torch.ones(2, 4)
    assert_same_bits(compiled(both, backend="aot_eager")(*arguments), both(*arguments))


@in_place_operators
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no tracer")
@pytest.mark.filterwarnings("ignore")
def test_a_jit_trace_records_the_kernel(op):
    arguments = op.make(SHAPE, torch.float32, "cpu")
    name = op.replaces[-1]

    def function(tensor):
        return op({**arguments, name: tensor})

    traced = torch.jit.trace(function, arguments[name], check_trace=False)
    other = torch.randn_like(arguments[name])
    assert_same_bits(traced(other), function(other))


@every_operator
def test_inference_mode(op, default_device):
    arguments = op.make(SHAPE, torch.bfloat16, default_device)
    expected = op(arguments)
    with torch.inference_mode():
        assert_same_bits(op(clone(arguments), blank_like(expected)), expected)


@every_operator
def test_dispatch_modes_see_one_operator(op, default_device):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    seen = []
    arguments = op.make(SHAPE, torch.bfloat16, default_device)
    with Recorder():
        result = op(arguments)
    assert [f.namespace for f in seen if not (f.is_view or "empty" in f.name())] == ["spotweld"]
    assert_same_bits(result, op(arguments))


@every_operator
def test_tensor_subclasses(op):
    class Tagged(torch.Tensor):
        pass

    arguments = op.make(SHAPE, torch.bfloat16, "cpu")
    result = op(map_inputs(arguments, lambda tensor: tensor.as_subclass(Tagged)))
    plain = [tensor.as_subclass(torch.Tensor) for tensor in written(result)]
    assert_same_bits(plain, written(op(arguments)))


@every_operator
def test_fake_and_meta_tensors_get_shapes(op):
    arguments = op.make(SHAPE, torch.bfloat16, "cpu")
    expected = [(t.shape, t.dtype) for t in written(op(arguments))]
    for convert in (FakeTensorMode(allow_non_fake_inputs=True).from_tensor, lambda t: t.to("meta")):
        result = op(pytree.tree_map_only(torch.Tensor, convert, arguments))
        assert [(t.shape, t.dtype) for t in written(result)] == expected


@every_operator
def test_runs_on_the_current_stream(op, gpu):
    source = op.make(SHAPE, torch.bfloat16, gpu)
    expected = op(source)
    arguments = op.make(SHAPE, torch.bfloat16, gpu)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        for late, value in zip(tensors_of(arguments), tensors_of(source), strict=True):
            raw(late).copy_(raw(value))
        result = op(arguments)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@every_operator
def test_cuda_graph_replays_on_new_values(op, gpu):
    arguments = op.make(SHAPE, torch.bfloat16, gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = op(arguments)
    fresh = op.make(SHAPE, torch.bfloat16, gpu)
    for captured, value in zip(tensors_of(arguments), tensors_of(fresh), strict=True):
        raw(captured).copy_(raw(value))
    graph.replay()
    assert_same_bits(result, op(fresh))


@in_place_operators
def test_a_chain_of_launches_sees_each_result(op, gpu):
    def chain(arguments, between):
        buffers = op.in_place(arguments)
        for _ in range(8):
            op(arguments, buffers)
            between()
        return buffers

    arguments = op.make((300, 1536), torch.float32, gpu)
    expected = chain(clone(arguments), torch.cuda.synchronize)
    torch.cuda._sleep(20_000_000)  # So that the launches queue up, back to back.
    assert_same_bits(chain(arguments, lambda: None), expected)


@every_operator
@pytest.mark.parametrize("shape", [(2, 129, 3072), (2, 3, 77), (0, 4096)], ids=str)
def test_one_launch_and_no_memory_but_the_outputs(op, shape, gpu):
    arguments = op.make(shape, torch.bfloat16, gpu)
    buffers = op(arguments)

    def allocations_of(*call):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        op(*call)
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before

    assert allocations_of(arguments) == sum(t.numel() > 0 for t in written(buffers))
    assert allocations_of(arguments, buffers) == 0
    launches = launches_of(lambda: op(arguments, buffers))
    finds_maxima_first = op.name == "quantize_fp8_tensor" or (op.name, shape[-1]) == (
        "quantize_fp8_block",
        77,
    )
    if 0 in shape:
        assert len(launches) == any(t.numel() for t in written(buffers)), launches
    else:
        assert len(launches) == (3 if finds_maxima_first else 1), launches


@pytest.mark.parametrize("op", [op for op in OPERATORS if op.takes_quant], ids=repr)
def test_fused_quantization_is_one_launch(op, gpu):
    static = {"quant": FP8_TENSOR, "quant_scale": torch.ones(1, device=gpu)}
    options = [
        static,
        *(quant_options(scheme, gpu) for scheme in (FP8_ROW, FP8_GROUP, MXFP8, NVFP4)),
    ]
    inputs = [op.make(shape, torch.bfloat16, gpu) for shape in [(129, 3072), (3, 77), (2, 70000)]]
    calls = [arguments | option for arguments in inputs for option in options]
    assert len(launches_of(lambda: [op(call) for call in calls])) == len(calls)


@every_operator
def test_many_threads_at_once(op, device):
    def work(arguments):
        stream = torch.cuda.Stream() if device.type == "cuda" else None
        with torch.cuda.stream(stream):
            return [op(arguments) for _ in range(10)]

    inputs = [op.make((40, 1024), torch.bfloat16, device) for _ in range(4)]
    expected = [[op(arguments)] * 10 for arguments in inputs]
    torch.get_device_module(device).synchronize()
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(work, inputs))
    torch.get_device_module(device).synchronize()
    assert_same_bits(actual, expected)
