"""The latent cache at GLM-5.3-Flash's width, with slots scattered over a cache far larger than L2.

The peers have an easier task: they index a flat view of the cache, and skip no negative slots.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spotweld import dsa, reference
from spotweld.bench.harness.case import (
    HOST_TABLE,
    OURS,
    SMALL_ROWS,
    Case,
    Function,
    Options,
    Result,
)
from spotweld.bench.harness.memory_bound import time_memory_bound
from spotweld.bench.harness.overheads import host_cost
from spotweld.bench.harness.peers import pytorch_peers

_WIDTH = 512
_PAGE_SIZE = 64
_EPS = 1e-5
_E4M3 = torch.float8_e4m3fn


def _normalized(kv: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(kv.float(), weight.shape, weight.float(), _EPS)


def _codes(values: Tensor) -> Tensor:
    return values.clamp(-448, 448).to(_E4M3)


def _write_512(cache: Tensor, kv: Tensor, weight: Tensor, slots: Tensor) -> None:
    if torch.compiler.is_compiling():
        cache[slots] = _codes(_normalized(kv, weight))
    else:
        cache.view(torch.uint8)[slots] = _codes(_normalized(kv, weight)).view(torch.uint8)


def _write_656(cache: Tensor, kv: Tensor, weight: Tensor, slots: Tensor, rope: Tensor) -> None:
    tiles = _normalized(kv, weight).unflatten(-1, (-1, 128))
    scales = (tiles.abs().amax(-1) / 448).clamp(min=1e-4).log2().ceil().exp2()
    # The fields are written together, or else the compiler would copy the whole cache.
    fields = (_codes(tiles / scales[..., None]).flatten(1), scales, rope)
    cache[slots] = torch.cat([field.view(torch.uint8) for field in fields], -1)


def _gather_512(cache: Tensor, slots: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return cache[slots].bfloat16()
    return cache.view(torch.uint8)[slots].view(_E4M3).bfloat16()


def _new_cache(entry: int, device: torch.device) -> Tensor:
    pages = 16384 if device.type == "cuda" else 2048
    cache = torch.zeros(pages, _PAGE_SIZE, entry, dtype=torch.uint8, device=device)
    return cache if entry == 656 else cache.view(_E4M3)


def _scattered(tokens: int, cache: Tensor) -> Tensor:
    return torch.randperm(len(cache) * _PAGE_SIZE, device=cache.device)[:tokens].clone()


def _inputs(tokens: int, cache: Tensor) -> dict[str, Tensor]:
    random = partial(torch.randn, dtype=torch.bfloat16, device=cache.device)
    inputs = {"kv": random(tokens, _WIDTH), "weight": random(_WIDTH)}
    if cache.shape[-1] > _WIDTH:
        inputs["rope"] = random(tokens, dsa.ROPE_WIDTH)
    return inputs | {"slots": _scattered(tokens, cache)}


def _peers(formula: Function, cache: Tensor, peers: tuple[str, ...]) -> dict[str, Function]:
    functions = pytorch_peers(formula, peers, cache.device)
    return {name: partial(function, cache.flatten(0, 1)) for name, function in functions.items()}


def _write(entry: int, tokens: int, peers: tuple[str, ...], device: torch.device) -> Result:
    cache = _new_cache(entry, device)
    entries = cache.view(torch.uint8).flatten(0, 1)

    def verify(function: Function, inputs: dict[str, Any]) -> Tensor:
        entries[inputs["slots"]] = 0
        function(**inputs)
        written = entries[inputs["slots"]]
        in_order = {**inputs, "slots": torch.arange(tokens, device=device)}
        expected = reference.latent_write(cache=written, eps=_EPS, **in_order)
        wrong = (written != expected).float().mean()  # Only values next to a tie may differ.
        assert wrong < 0.01, f"{wrong:.1%} of the bytes differ"
        return written

    ours = partial(dsa.latent_write, cache=cache, eps=_EPS)
    formula: Function = _write_656 if entry == 656 else _write_512
    implementations: dict[str, Function] = {OURS: ours, **_peers(formula, cache, peers)}
    return time_memory_bound(partial(_inputs, tokens, cache), implementations, verify, device)


def _gather(entry: int, tokens: int, peers: tuple[str, ...], device: torch.device) -> Result:
    cache = _new_cache(entry, device)
    entries = cache.view(torch.uint8).flatten(0, 1).random_(0x7F)

    def verify(function: Function, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        output = function(**inputs)
        assert torch.equal(output.double(), reference.latent_gather(cache, **inputs)), "it differs"
        return output, entries[inputs["slots"]]  # The entries count as bytes moved.

    implementations: dict[str, Function] = {
        OURS: partial(dsa.latent_gather, cache),
        **_peers(_gather_512, cache, peers),
    }
    return time_memory_bound(
        lambda: {"slots": _scattered(tokens, cache)}, implementations, verify, device
    )


def _host_cost(device: torch.device) -> Result:
    cache = _new_cache(_WIDTH, device)
    flat = cache.flatten(0, 1)
    kv, weight, slots = _inputs(1, cache).values()
    calls = {
        OURS: lambda: dsa.latent_write(kv, weight, cache, slots, eps=_EPS),
        "eager": lambda: _write_512(flat, kv, weight, slots),
    }
    return host_cost(calls, device)


_Timer = Callable[[int, int, tuple[str, ...], torch.device], Result]
_ON_GPU: list[tuple[_Timer, int, int]] = [
    *((_write, 512, tokens) for tokens in (1, 16, 64, 4096, 65536)),
    *((_write, 656, tokens) for tokens in (16, 65536)),
    (_gather, 512, 65536),
]
_ON_CPU: list[tuple[_Timer, int, int]] = [
    (_write, 512, 8192),
    (_write, 656, 8192),
    (_gather, 512, 8192),
]


def cases(options: Options) -> Iterator[Case]:
    def case(table: str, device: torch.device, timer: _Timer, entry: int, tokens: int) -> Case:
        name = f"latent{timer.__name__}, {tokens} x {entry} bytes"
        return Case(table, name, partial(timer, entry, tokens, options.peers, device))

    if options.gpu is not None:
        for timer, entry, tokens in _ON_GPU:
            title = f"1 to {SMALL_ROWS} rows" if tokens <= SMALL_ROWS else "The latent cache"
            yield case(f"{title} on the GPU, µs", options.gpu, timer, entry, tokens)
        yield Case(HOST_TABLE, "latent_write", partial(_host_cost, options.gpu))
    for row in _ON_CPU:
        yield case("Row operators on the CPU, µs", torch.device("cpu"), *row)
