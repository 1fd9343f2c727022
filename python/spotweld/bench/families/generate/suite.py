"""The cases for `generate`: its first call, a prefill, and the steps of decoding."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from importlib.util import find_spec

import torch

from spotweld.bench.families.generate import vllm_peer
from spotweld.bench.families.generate.models import Caller, Models, SmolLM2, weight_bytes
from spotweld.bench.families.generate.timing import Workload, prefill_ms, step_ms, streamed_step_ms
from spotweld.bench.families.models.architectures import Qwen3
from spotweld.bench.harness.case import OURS, READ, VLLM, Case, Options, Result, is_picked
from spotweld.bench.harness.limits import read_calls
from spotweld.bench.harness.peers import left_out
from spotweld.bench.harness.timing import time_interleaved

FIRST_CALL = "First call of generate, ms"
PREFILL = "Prefill through generate, ms"
DECODING = "Decoding through generate, ms a step"
SAMPLED = "Top-p with a penalty through generate, ms a step"
ON_CPU = "Decoding through generate on the CPU, ms a step"
LATER, GREEDY = "later call", "greedy"

_SAMPLING = {"temperature": 0.7, "top_k": 0, "top_p": 0.9, "repetition_penalty": 1.1}
_STOCK_STEPS = 12
"""Python sets the stock model's pace on a GPU, so a few of its slow steps are enough."""
_STOCK_TOKENS = 2**15
"""The stock model is left out above this many tokens, as its prefills would take too long."""
_READ_PARTS = 8
"""The read-only time is scaled from a buffer this many times smaller, yet far larger than L2."""

_Measure = Callable[[Models, Workload, tuple[str, ...]], Result]


def _first_call(models: Models, work: Workload, peers: tuple[str, ...]) -> Result:
    ours, prompts = Caller(models.accelerated()), work.prompts(models.vocabulary)
    if work.batch > 1:  # Only the batch size is new, even if --filter left out the earlier call.
        ours(prompts[:1], work.steps)
    first, *later = (1e3 * ours(prompts, work.steps) for _ in range(1 + work.rounds))
    return Result({OURS: first, LATER: min(later)}, notes=[models.check(ours)])


def _callers(models: Models, work: Workload, peers: tuple[str, ...]) -> dict[str, Caller]:
    callers = {OURS: Caller(models.accelerated(work.fp8))}
    return callers | ({"eager": Caller(models.stock)} if "eager" in peers else {})


def _prefill(models: Models, work: Workload, peers: tuple[str, ...]) -> Result:
    callers = _callers(models, work, peers)
    times = prefill_ms(callers, work, models.vocabulary)
    return Result(times, notes=[models.check(callers[OURS])])


def _read_ms(size: int, device: torch.device) -> tuple[float, list[str]]:
    pages = -(-size // (_READ_PARTS * 8192))
    readers, notes = read_calls([torch.randn(pages, 4096, dtype=torch.bfloat16, device=device)])
    return min(time_interleaved(readers, device).values()) * _READ_PARTS / 1e3, notes


def _decoding(models: Models, work: Workload, peers: tuple[str, ...]) -> Result:
    """The stock model is in BF16, whatever Spotweld's precision is."""
    ours = Caller(models.accelerated(work.fp8))
    timer = streamed_step_ms if work.streamed else step_ms
    result = Result(timer({OURS: ours}, work, models.vocabulary), notes=[models.check(ours)])
    if work.batch == 1 and ours.model.device.type == "cuda":
        result.bytes_moved = weight_bytes(ours.model)
        result.values[READ], notes = _read_ms(result.bytes_moved, ours.model.device)
        result.notes += notes
    if "eager" in peers and work.batch * work.context <= _STOCK_TOKENS:
        # The first round also warms up, as PyTorch's attention may make a plan for each length.
        stock, brief = {"eager": Caller(models.stock)}, replace(work, steps=_STOCK_STEPS, rounds=2)
        try:
            result.values |= streamed_step_ms(stock, brief, models.vocabulary)
        except RuntimeError as error:
            result.notes.append(left_out("eager", error))
    return result


def _sampled(models: Models, work: Workload, peers: tuple[str, ...]) -> Result:
    model = models.accelerated()
    callers = {OURS: Caller(model, do_sample=True, **_SAMPLING), GREEDY: Caller(model)}
    times = step_ms(callers, work, models.vocabulary)
    return Result(times, notes=[models.check(callers[GREEDY])], shares_of=[GREEDY])


def _decoding_in_turns(models: Models, work: Workload, peers: tuple[str, ...]) -> Result:
    callers = _callers(models, work, peers)
    times = streamed_step_ms(callers, work, models.vocabulary)
    return Result(times, notes=[models.check(callers[OURS])])


_MEASURES: dict[str, _Measure] = {
    FIRST_CALL: _first_call,
    PREFILL: _prefill,
    DECODING: _decoding,
    SAMPLED: _sampled,
    ON_CPU: _decoding_in_turns,
}


@dataclass(frozen=True)
class Row:
    table: str
    model: Qwen3 | SmolLM2
    work: Workload
    label: str = ""

    @property
    def name(self) -> str:
        return f"{self.model.name}, {self.label or self.work}"


# The order matters. No call may precede the first, and FP8 takes the place of the BF16 model.
ROWS = (
    Row(FIRST_CALL, Qwen3(), Workload(1, 128, steps=32), "a loaded model"),
    Row(FIRST_CALL, Qwen3(), Workload(4, 128, steps=32), "a new batch size"),
    Row(PREFILL, Qwen3(), Workload(1, 4096, steps=0)),
    Row(SAMPLED, Qwen3(), Workload(1, 1024)),
    Row(DECODING, Qwen3(), Workload(1, 1024)),
    Row(DECODING, Qwen3(), Workload(16, 1024)),
    Row(DECODING, Qwen3(), Workload(16, 8192, streamed=True, rounds=1)),
    Row(DECODING, Qwen3(), Workload(1, 1024, fp8=True)),
    Row(ON_CPU, SmolLM2(), Workload(1, 64, steps=16)),
    Row(ON_CPU, SmolLM2(), Workload(16, 64, steps=16)),
)


def cases_of(rows: Sequence[Row], options: Options) -> Iterator[Case]:
    """The cases run on the GPU if there is one, except for those of the CPU's table."""
    cpu = torch.device("cpu")
    models_of = lru_cache(maxsize=1)(Models)  # The next model frees the one before.
    with_vllm = [
        row
        for row in rows
        if VLLM in options.peers and row.table in (PREFILL, DECODING)
        if is_picked(options.filters, row.table, row.name)
    ]

    @cache
    def vllm_results(model: Qwen3) -> dict[Workload, Result]:
        return vllm_peer.measure(model, [row.work for row in with_vllm if row.model == model])

    def run(row: Row) -> Result:
        # vLLM must have come and gone before the first model is built, even for another row.
        peer = vllm_results(row.model) if with_vllm and isinstance(row.model, Qwen3) else {}
        models = models_of(row.model, cpu if row.table == ON_CPU else options.gpu or cpu)
        result = _MEASURES[row.table](models, row.work, options.peers)
        if row in with_vllm:
            result.values |= peer[row.work].values
            result.notes += peer[row.work].notes
        return result

    for row in rows:
        yield Case(row.table, row.name, partial(run, row))


def cases(options: Options) -> Iterator[Case]:
    if find_spec("transformers") is not None:
        yield from cases_of([r for r in ROWS if options.gpu or r.table == ON_CPU], options)
