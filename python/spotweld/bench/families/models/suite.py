"""The cases for whole models: forward passes and memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from importlib.util import find_spec

import torch

from spotweld.bench.families.models.architectures import Architecture, Qwen3, Wan
from spotweld.bench.families.models.variants import PRECISIONS, WITH_FP8_ATTENTION, Variants
from spotweld.bench.harness.case import OURS, Case, Options, Result
from spotweld.bench.harness.peers import left_out
from spotweld.bench.harness.timing import time_interleaved
from spotweld.nn import QuantizedLinear

_ROUNDS = 3
_Row = tuple[str, str, Callable[[Variants], Result]]
"""A case's table and name, and what measures it."""


def _forward(variants: Variants, precision: str, peers: tuple[str, ...]) -> Result:
    """The peers run the stock BF16 model, whatever Spotweld's precision is."""
    compared = {OURS: variants.accelerated(precision)}
    notes = [variants.check(OURS, compared[OURS])]
    if "eager" in peers:
        compared["eager"] = variants.stock
    if "torch.compile" in peers:
        try:
            notes.append(variants.check("torch.compile", variants.compiled))
            compared["torch.compile"] = variants.compiled
        except Exception as error:
            notes.append(left_out("torch.compile", error))
    calls = {name: [variant.forward] for name, variant in compared.items()}
    times = time_interleaved(calls, variants.device, wall=True, rounds=_ROUNDS, warm_up=False)
    values = {name: time / 1e3 for name, time in times.items()}
    return Result(values, notes=notes, speedups_over=[name for name in values if name != OURS])


def _peak_memory(variants: Variants, precision: str) -> Result:
    compared = {OURS: variants.accelerated(precision), "eager": variants.stock}
    variants.check(OURS, compared[OURS])
    values = {name: variant.peak_bytes / 1e6 for name, variant in compared.items()}
    return Result(values, shares_of=["eager"])


def _fp8_size(variants: Variants) -> Result:
    """Measures the quantized linears, with their scales and biases."""
    modules = variants.accelerated("FP8").model.modules()
    linears = [module for module in modules if isinstance(module, QuantizedLinear)]
    size = sum(tensor.nbytes for linear in linears for tensor in linear.state_dict().values())
    in_bf16 = sum(2 * t.numel() for m in linears for t in (m.weight, m.bias) if t is not None)
    return Result({OURS: size / 1e6, "BF16": in_bf16 / 1e6}, shares_of=["BF16"])


def _rows(architecture: Architecture, options: Options) -> Iterator[_Row]:
    # FP8 attention is meant for the long sequences of video models.
    precisions = (*PRECISIONS, WITH_FP8_ATTENTION) if isinstance(architecture, Wan) else PRECISIONS
    for precision in precisions:
        name = f"{architecture}, {precision}"
        timed = partial(_forward, precision=precision, peers=options.peers)
        yield "Forward pass of a model, ms", name, timed
        if options.gpu is not None:
            measured = partial(_peak_memory, precision=precision)
            yield "Peak memory of a model with its weights, MB", name, measured
    # Wan has the same linears whether it starts from text or from an image.
    if not (isinstance(architecture, Wan) and architecture.from_image):
        yield "Size of a model's FP8 linears, MB", architecture.name, _fp8_size


def cases_of(architectures: Sequence[Architecture], options: Options) -> Iterator[Case]:
    """The cases run on the GPU if there is one. Those of a model share its weights."""
    # A cache of one entry frees each model before the next is built.
    variants_of = lru_cache(maxsize=1)(partial(Variants, device=options.gpu or torch.device("cpu")))

    def run(architecture: Architecture, measure: Callable[[Variants], Result]) -> Result:
        return measure(variants_of(architecture))

    for architecture in architectures:
        if find_spec(architecture.package) is not None:
            for table, name, measure in _rows(architecture, options):
                yield Case(table, name, partial(run, architecture, measure))


def cases(options: Options) -> Iterator[Case]:
    if options.gpu is not None:
        yield from cases_of([Wan(), Wan(from_image=True), Qwen3()], options)
