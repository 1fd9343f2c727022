"""Every operator is at home in PyTorch: buffers, autograd, the compiler, streams and graphs."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from arguments import blank_like, clone, map_inputs, results, tensors_of, written
from helpers import assert_same_bits, compiled, launches_of, raw
from operator_traits import RowOperator
from operators import OPERATORS
from row_operators import ROW_OPERATORS
from schemes import quant_options
from spotweld import FP8_GROUP, FP8_ROW, FP8_TENSOR, MXFP8, NVFP4, Quantized, gelu, quantize


def each_of(operators):
    return pytest.mark.parametrize("op", list(operators), ids=repr)


every_operator = each_of(OPERATORS)
operators_with_out = each_of(op for op in OPERATORS if not op.updates)
in_place_operators = each_of(op for op in OPERATORS if isinstance(op, RowOperator) and op.replaces)
FIRST_OF_EACH_FAMILY = {op.function.__module__: op for op in reversed(OPERATORS)}.values()


@pytest.fixture
def compile_op(op, default_device, full):
    """Compiles `op`. All operators reach Inductor in the same way, apart from E8M0 scales, so on
    the CPU most of them stop at `aot_eager`, which is quicker."""
    is_sample = op in FIRST_OF_EACH_FAMILY or "mxfp8" in op.name
    inductor = full or is_sample or default_device.type == "cuda"
    return partial(compiled, op.function, backend="inductor" if inductor else "aot_eager")


@operators_with_out
def test_out_is_written_and_returned(op, device):
    arguments = op.example(device)
    expected = op(arguments)
    buffers = blank_like(expected)
    versions = [tensor._version for tensor in written(buffers)]
    result = op(arguments, buffers)
    assert all(a is b for a, b in zip(results(result), results(buffers), strict=True))
    assert_same_bits(result, expected)
    assert [tensor._version - 1 for tensor in written(buffers)] == versions


@each_of(op for op in OPERATORS if op.updates)
def test_updated_arguments_are_returned(op, device):
    arguments = op.example(device)
    updated = [arguments[name] for name in op.updates]
    versions = [tensor._version for tensor in updated]
    assert all(a is b for a, b in zip(results(op(arguments)), updated, strict=True))
    assert [tensor._version - 1 for tensor in updated] == versions


@every_operator
def test_inputs_are_not_written(op, device):
    arguments = op.example(device)
    inputs = tensors_of(op.inputs(arguments))
    before = clone(inputs)
    op(arguments)
    assert_same_bits(inputs, before)


@operators_with_out
def test_results_share_no_memory_with_the_inputs(op):
    arguments = op.example("cpu")
    tensors = [*tensors_of(arguments), *written(op(arguments))]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)


def lazily_negated(tensor):
    """The same values, in memory that holds their opposites."""
    if tensor.dtype != torch.float32:
        return tensor
    return torch.complex(torch.zeros_like(tensor), -tensor).conj().imag


@every_operator
def test_lazily_negated_inputs(op, default_device):
    arguments = op.example(default_device, torch.float32)
    expected = op.expected(arguments)
    negated = pytree.tree_map_only(torch.Tensor, lazily_negated, op.inputs(arguments))
    assert_same_bits(written(op(arguments | negated)), written(expected))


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
def test_compiles_with_dynamic_shapes(op, compile_op, default_device):
    function = compile_op(dynamic=True)
    for count, size in enumerate(op.sizes.dynamic):
        arguments = op.make(size, torch.bfloat16, default_device)
        expected = op.expected(arguments)
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            assert_same_bits(function(**arguments), expected)
        if op.updates:
            assert_same_bits([arguments[name] for name in op.updates], expected)


@operators_with_out
def test_compiles_with_out(op, compile_op, default_device):
    arguments = op.example(default_device)
    expected = op(arguments)
    buffers = blank_like(expected)
    if isinstance(buffers, Quantized) and buffers.scheme == MXFP8 and default_device.type == "cpu":
        buffers.scale = raw(buffers.scale)  # Inductor's C++ back end cannot write an E8M0 input.
    compile_op()(**arguments, **op.into(buffers))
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
def test_compiles_in_place(op, compile_op, default_device):
    arguments = op.example(default_device)
    expected = op(arguments)
    buffers = op.in_place(arguments)
    compile_op()(**arguments, **op.into(buffers))
    assert_same_bits(buffers, expected)


@each_of(op for op in OPERATORS if op.takes_quant or op.name == "scaled_mm")
@pytest.mark.parametrize(
    "scheme",
    [MXFP8, NVFP4, FP8_GROUP, FP8_TENSOR],
    ids=["mxfp8", "nvfp4", "fp8_group", "fp8_tensor"],
)
def test_compiles_with_quant(op, scheme, compile_op, default_device):
    arguments = op.example(default_device) | quant_options(scheme, default_device)
    assert_same_bits(compile_op(dynamic=True)(**arguments), op(arguments))


@every_operator
@pytest.mark.parametrize("compile_it", [False, True], ids=["eager", "compiled"])
def test_forward_takes_grad_and_backward_raises(op, compile_it, compile_op, default_device):
    arguments = op.example(default_device, torch.float32)
    expected = op.expected(arguments)
    inputs = tensors_of(op.inputs(arguments))
    tracked = [tensor.requires_grad_() for tensor in inputs if tensor.dtype == torch.float32]
    result = (compile_op() if compile_it else op.function)(**arguments)
    assert_same_bits(result, expected)
    outputs = [tensor for tensor in written(result) if tensor.is_floating_point()]
    if tracked and outputs:
        output = outputs[0]
        with pytest.raises(RuntimeError, match="inference only"):
            output.backward(torch.zeros_like(raw(output)).view(output.dtype))


@in_place_operators
def test_in_place_leaves_no_stale_history(op, default_device):
    arguments = op.example(default_device, torch.float32)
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
    arguments = op.example(default_device, torch.float32)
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
    arguments = op.example("cpu", torch.float32)
    name = op.replaces[-1]

    def function(tensor):
        return op({**arguments, name: tensor})

    traced = torch.jit.trace(function, arguments[name], check_trace=False)
    other = torch.randn_like(arguments[name])
    assert_same_bits(traced(other), function(other))


@every_operator
def test_inference_mode(op, default_device):
    arguments = op.example(default_device)
    expected = op.expected(arguments)
    with torch.inference_mode():
        buffers = None if op.updates else blank_like(expected)
        assert_same_bits(op(clone(arguments), buffers), expected)


@every_operator
def test_dispatch_modes_see_one_operator(op, default_device):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    seen = []
    arguments = op.example(default_device)
    expected = op.expected(arguments)
    with Recorder():
        result = op(arguments)
    assert [f.namespace for f in seen if not (f.is_view or "empty" in f.name())] == ["spotweld"]
    assert_same_bits(result, expected)


@every_operator
def test_tensor_subclasses(op):
    class Tagged(torch.Tensor):
        pass

    arguments = op.example("cpu")
    expected = op.expected(arguments)
    result = op(map_inputs(arguments, lambda tensor: tensor.as_subclass(Tagged)))
    plain = [tensor.as_subclass(torch.Tensor) for tensor in written(result)]
    assert_same_bits(plain, written(expected))


@every_operator
def test_fake_and_meta_tensors_get_shapes(op):
    arguments = op.example("cpu")
    expected = [(t.shape, t.dtype) for t in written(op(arguments))]
    for convert in (FakeTensorMode(allow_non_fake_inputs=True).from_tensor, lambda t: t.to("meta")):
        result = op(pytree.tree_map_only(torch.Tensor, convert, arguments))
        assert [(t.shape, t.dtype) for t in written(result)] == expected


def copy_tensors(target, source):
    for tensor, value in zip(tensors_of(target), tensors_of(source), strict=True):
        raw(tensor).copy_(raw(value))


@every_operator
def test_runs_on_the_current_stream(op, gpu):
    source = op.example(gpu)
    expected = op.expected(source)
    arguments = op.example(gpu)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        copy_tensors(arguments, source)
        result = op(arguments)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@every_operator
def test_cuda_graph_replays_on_new_values(op, gpu):
    arguments = op.example(gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = op(arguments)
    fresh = op.example(gpu)
    copy_tensors(arguments, fresh)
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


def allocations_of(call):
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    call()
    return torch.cuda.memory_stats()["allocation.all.allocated"] - before


@pytest.mark.parametrize(
    ("op", "size"),
    [(op, size) for op in OPERATORS for size in (*op.sizes.launched, op.sizes.empty)],
    ids=str,
)
def test_few_launches_and_no_memory_but_the_outputs(op, size, gpu):
    arguments = op.make(size, torch.bfloat16, gpu)
    result = op(arguments)
    buffers = None if op.updates else result
    outputs = 0 if op.updates else sum(tensor.numel() > 0 for tensor in written(result))
    scratch = (0, 1) if op.takes_scratch else (0,)
    assert allocations_of(lambda: op(arguments)) - outputs in scratch
    assert allocations_of(lambda: op(arguments, buffers)) in scratch
    launches = launches_of(lambda: op(arguments, buffers))
    # An empty input still gets its scale, if the whole tensor has one.
    expected = min(outputs, 1) if size == op.sizes.empty else op.launches(size)
    assert len(launches) == expected, launches


@each_of(op for op in ROW_OPERATORS if op.takes_quant)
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

    inputs = [op.make(op.sizes.large, torch.bfloat16, device) for _ in range(4)]
    expected = [[op.expected(arguments)] * 10 for arguments in inputs]
    torch.get_device_module(device).synchronize()
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(work, inputs))
    torch.get_device_module(device).synchronize()
    assert_same_bits(actual, expected)
