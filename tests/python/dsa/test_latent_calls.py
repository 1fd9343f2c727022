"""The errors of the latent cache's operators, and what PyTorch sees of a write and then a read."""

import pytest
import torch

from arguments import clone, tensor_names
from caches import blank_cache, gather_arguments, write_arguments
from helpers import assert_same_bits, compiled
from spotweld.dsa import latent_gather, latent_write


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


def test_a_compiled_gather_sees_the_write_before_it(default_device):
    arguments = clone(write_arguments("tiled", (7, 9, 512), default_device))
    expected = round_trip(**clone(arguments))
    assert_same_bits(compiled(round_trip, dynamic=True)(**arguments), expected)
    assert_same_bits(arguments["cache"], expected[0])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn], ids=str)
def test_backward_through_the_cache_raises(dtype, default_device):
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
