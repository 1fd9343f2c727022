"""The promises of errors and of PyTorch, for the latent cache's operators. They address a buffer by
slot and not by row, so they have no place in the table of operators."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from caches import EXTRA_BYTES, blank_cache, gather_arguments, write_arguments
from helpers import assert_same_bits, compiled, launches_of, raw
from operators import clone, tensor_names
from spotweld.dsa import latent_gather, latent_write

every_layout = pytest.mark.parametrize("layout", EXTRA_BYTES)


def round_trip(kv, weight, cache, slots, eps, scale, rope=None):
    latent_write(kv, weight, cache, slots, eps=eps, scale=scale, rope=rope)
    return cache, latent_gather(cache, slots, scale=scale, with_rope=rope is not None)


def bad_caches(cache):
    def blank(entry):
        return blank_cache(entry, cache.device)

    return [
        ({"cache": cache.to(torch.int8)}, "cache dtype"),
        ({"cache": cache.bfloat16()}, "cache dtype"),
        ({"cache": cache.view(torch.float8_e5m2)}, "cache dtype"),
        ({"cache": cache.flatten()}, "cache shape"),
        ({"cache": cache[None]}, "cache shape"),
        ({"cache": blank(584)}, "cache entry size must be 512, 576 or 656 .*got 584"),
        ({"cache": blank(512)}, "cache entry size must be one with room for rope"),
        ({"cache": blank(656)}, "scale must be 1 "),
        ({"cache": blank(656), "scale": torch.ones(1, device=cache.device)}, "scale must be 1 "),
        ({"cache": cache.to("meta")}, "cache device"),
        ({"cache": None}, "cache must be a tensor"),
        ({"slots": [0, 1, 2]}, "slots must be a tensor"),
        ({"slots": torch.zeros(3, device=cache.device)}, "slots dtype"),
        ({"scale": torch.ones(2, device=cache.device)}, "scale shape"),
        ({"scale": torch.ones(1, device=cache.device).bfloat16()}, "scale dtype"),
        *(({"scale": s}, "scale") for s in (0, -1.0, torch.nan, torch.inf, 1e-40, 1e60, "1", None)),
    ]


def assert_refused(function, arguments, cases, written):
    before = written.clone()
    for change, subject in cases:
        with pytest.raises(ValueError, match=rf"^{function.__name__}: (?={subject}).* must be .+"):
            function(**(arguments | change))
        assert_same_bits(written, before)


def test_bad_writes(default_device):
    arguments = write_arguments("with_rope", (3, 512), default_device)
    kv, weight, rope, slots, cache = (arguments[name] for name in tensor_names(arguments))
    cases = [
        *bad_caches(cache),
        ({"kv": kv.double()}, "kv dtype"),
        ({"kv": kv[0, 0]}, "kv rank"),
        ({"kv": None}, "kv must be a tensor"),
        ({"weight": weight.half()}, "weight dtype"),
        ({"weight": weight[1:]}, "weight shape"),
        ({"rope": rope.float()}, "rope dtype"),
        ({"rope": rope[:, :32]}, "rope shape"),
        ({"slots": slots[:2]}, "slots shape"),
        ({"cache": cache[:1].expand(cache.shape)}, "cache strides"),
        (
            {"kv": cache[0, :3, :].flatten().view(torch.bfloat16)[:512].expand(3, 512)},
            "cache memory",
        ),
        *(({"eps": eps}, "eps") for eps in (-1e-6, torch.nan, torch.inf, None)),
    ]
    if default_device.type == "cuda":
        cases += [({name: arguments[name].cpu()}, f"{name} device") for name in ("slots", "cache")]
    assert_refused(latent_write, arguments, cases, cache)


def test_bad_gathers(default_device):
    arguments = gather_arguments(write_arguments("with_rope", (3, 512), default_device))
    cache = arguments["cache"]
    out = torch.zeros(3, 576, dtype=torch.bfloat16, device=default_device)
    cases = [
        *bad_caches(cache),
        ({"cache": cache[:1, :1].expand(2**16, 2**15 + 1, 576)}, "cache shape"),
        ({"width": -1}, "width"),
        ({"width": 512.0}, "width"),
        ({"width": 500, "out": None}, "cache entry size must be 500 or 564"),
        ({"dtype": torch.float64}, "dtype"),
        ({"dtype": torch.float16}, "out dtype"),
        ({"out": out.double()}, "out dtype"),
        ({"out": out[:, :512]}, "out shape"),
        ({"out": out[:1].expand(3, 576)}, "out strides"),
        ({"out": cache.flatten().view(torch.bfloat16)[: out.numel()].view(3, 576)}, "out memory"),
    ]
    assert_refused(latent_gather, arguments | {"out": out}, cases, out)


def test_only_the_outputs_are_written_and_they_are_returned(default_device):
    arguments = write_arguments("tiled", (3, 512), default_device)
    before = clone(arguments)
    cache = arguments["cache"]
    out = torch.empty(3, 576, device=default_device)
    versions = cache._version, out._version
    assert latent_write(**arguments) is cache
    assert latent_gather(**gather_arguments(arguments), out=out) is out
    assert (cache._version, out._version) == (versions[0] + 1, versions[1] + 1)
    for name in ("kv", "weight", "rope", "slots"):
        assert_same_bits(arguments[name], before[name])


@pytest.mark.parametrize("layout", ["plain", "tiled"])
def test_compiles_with_dynamic_shapes(layout, default_device):
    function = compiled(round_trip, dynamic=True)
    for count, tokens in enumerate([(7, 9), (6, 11), (13, 4)]):
        arguments = write_arguments(layout, (*tokens, 512), default_device)
        if layout == "plain":
            arguments["scale"] = torch.tensor([0.1], device=default_device)
            arguments["cache"] = arguments["cache"].view(torch.float8_e4m3fn)
        arguments = clone(arguments)
        expected = round_trip(**clone(arguments))
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            assert_same_bits(function(**arguments), expected)
        assert_same_bits(arguments["cache"], expected[0])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn], ids=str)
def test_forward_takes_grad_and_backward_raises(dtype, default_device):
    arguments = write_arguments("with_rope", (3, 512), default_device, torch.float32)
    arguments["cache"] = arguments["cache"].view(dtype).clone()
    arguments["scale"] = torch.tensor([0.1], device=default_device)
    expected = round_trip(**clone(arguments))
    for name in ("kv", "weight", "rope", "scale"):
        arguments[name].requires_grad_()
    result = round_trip(**arguments)
    assert_same_bits(result, expected)
    with pytest.raises(RuntimeError, match="inference only"):
        result[1].sum().backward()


def test_inference_mode_and_fake_and_meta_tensors():
    arguments = write_arguments("tiled", (2, 3, 512), "cpu")
    with torch.inference_mode():
        values = round_trip(**clone(arguments))[1]
    assert_same_bits(values, round_trip(**arguments)[1])
    for convert in (FakeTensorMode(allow_non_fake_inputs=True).from_tensor, lambda t: t.to("meta")):
        result = round_trip(**pytree.tree_map_only(torch.Tensor, convert, arguments))[1]
        assert (result.shape, result.dtype) == (values.shape, values.dtype)


def copy_tensors(target, source):
    for name in tensor_names(target):
        raw(target[name]).copy_(raw(source[name]))


@every_layout
def test_runs_on_the_current_stream(layout, gpu):
    source, arguments = (write_arguments(layout, (9, 512), gpu) for _ in range(2))
    expected = round_trip(**clone(source))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        copy_tensors(arguments, source)
        result = round_trip(**arguments)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@every_layout
def test_cuda_graph_replays_on_new_values_and_slots(layout, gpu):
    fresh, arguments = (write_arguments(layout, (9, 512), gpu) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = round_trip(**arguments)
    copy_tensors(arguments, fresh)
    graph.replay()
    assert_same_bits(result, round_trip(**fresh))


@every_layout
@pytest.mark.parametrize("tokens", [0, 300])
def test_one_launch_each(layout, tokens, gpu):
    arguments = write_arguments(layout, (tokens, 512), gpu)
    assert len(launches_of(lambda: round_trip(**arguments))) == (2 if tokens else 0)


def test_many_threads_at_once(device):
    def work(arguments):
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            return [round_trip(**arguments) for _ in range(10)]

    inputs = [write_arguments("tiled", (80, 512), device) for _ in range(4)]
    expected = [[round_trip(**clone(arguments))] * 10 for arguments in inputs]
    torch.get_device_module(device).synchronize()
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(work, inputs))
    torch.get_device_module(device).synchronize()
    assert_same_bits(actual, expected)
