"""The whole DSA block, and its top-k selection alone, beside the same math in PyTorch.

A step is at the last position of its context, which completes a pool. At other positions, the
tokens of the incomplete pool add about 3 µs at batch 16 on an H100, and nothing at batch 1.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from spotweld import dsa
from spotweld.bench.families.dsa.config import BlockConfig
from spotweld.bench.families.dsa.pytorch_peer import PyTorchLayer
from spotweld.bench.harness.case import OURS, READ, Case, Options, Result
from spotweld.bench.harness.limits import read_calls
from spotweld.bench.harness.overheads import count_launches, peak_memory
from spotweld.bench.harness.peers import left_out, pytorch_peers
from spotweld.bench.harness.timing import Call, keep_fastest, rotation_size, time_interleaved

_TOLERANCE = 0.35
"""How far a peer's output may be from ours. Random latents average out, so changing a share s of
the selected pools moves an output by about sqrt(2 s). Rounding changes under 1% of them, and a
wrong selection changes half or more."""


def _agreeing(calls: Mapping[str, list[Call]]) -> tuple[dict[str, list[Call]], list[str]]:
    """Drops the peers whose output differs from ours, and returns a note on every peer."""
    expected = calls[OURS][0]().to(torch.float32, copy=True)
    kept, notes = {OURS: calls[OURS]}, []
    for name in [name for name in calls if name != OURS]:
        try:
            rows = (calls[name][0]() - expected).norm(dim=1) / expected.norm(dim=1)
            difference = float(rows.mean())
            assert difference < _TOLERANCE, f"it differs from {OURS} by {difference:.1%}"
        except Exception as error:
            notes.append(left_out(name, error))
        else:
            kept[name] = calls[name]
            notes.append(f"{name} differs by {difference:.1%}")
    return kept, notes


def _launch_note(calls: Mapping[str, list[Call]]) -> str:
    try:
        counts = [f"{count_launches(first)} for {name}" for name, (first, *_) in calls.items()]
    except (AttributeError, OSError, RuntimeError, TypeError) as error:  # PyTorch may be too old.
        return left_out("the count of launches", error)
    return f"launches: {', '.join(counts)}"


@dataclass(frozen=True)
class Suite:
    block: BlockConfig = BlockConfig()  # noqa: RUF009 (it is frozen)
    contexts: tuple[int, ...] = (4096, 32768, 131072)
    batches: tuple[int, ...] = (1, 16)
    layers: int = 4
    """Steps rotate through this many layers and caches. Their weights are 20 times L2's size."""
    prompt_tokens: int = 32768
    """The length of the prompt that is timed. The peer gets no longer one in any case."""
    peer_chunk: int = 1024

    def step(
        self, batch: int, context: int, peers: tuple[str, ...], device: torch.device
    ) -> Result:
        block = self.block
        x, table = block.inputs(batch, device), block.table(batch, context, device)
        positions = table.new_full((batch,), context - 1)
        layers = [block.layer(device) for _ in range(self.layers)]
        sets = [(layer, block.filled_cache(layer, table.numel())) for layer in layers]
        calls: dict[str, list[Call]] = {
            OURS: [partial(layer, x, cache, table, positions) for layer, cache in sets]
        }
        for name, step in pytorch_peers(PyTorchLayer.step, peers, device).items():
            calls[name] = [partial(step, PyTorchLayer(*one), x, table, positions) for one in sets]
        calls, notes = _agreeing(calls)

        size = block.step_bytes(layers[0], batch, context)
        readers: dict[str, list[Call]] = {}
        if device.type == "cuda":
            buffers = [torch.randn(-(-size // 8192), 2048, device=device) for _ in layers]
            readers, read_notes = read_calls(buffers)
            notes += read_notes
        times = time_interleaved(calls | readers, device)
        keep_fastest(times, readers, READ)
        if readers:
            notes.append(_launch_note(calls))
        return Result(times, size, ["; ".join(notes)] if notes else [])

    def _prompt_calls(
        self, tokens: int, peers: tuple[str, ...], device: torch.device
    ) -> dict[str, list[Call]]:
        """Gives each implementation its own cache and output, so that none hides another's bug."""
        block = self.block
        layer, x = block.layer(device), block.inputs(tokens, device)
        table = block.table(1, tokens, device)
        positions = torch.arange(tokens, dtype=torch.int32, device=device)
        new_cache = partial(layer.new_cache, table.numel(), block.page_size)
        where = (table, positions, torch.zeros_like(positions))
        calls: dict[str, list[Call]] = {
            OURS: [partial(layer, x, new_cache(), *where, out=torch.empty_like(x))]
        }
        for name, chunk in pytorch_peers(PyTorchLayer.chunk, peers, device).items():
            prompt, out = PyTorchLayer(layer, new_cache()).prompt, torch.empty_like(x)
            calls[name] = [partial(prompt, x, table, positions, out, self.peer_chunk, chunk)]
        return calls

    def prompt(self, peers: tuple[str, ...], device: torch.device) -> Result:
        calls, notes = _agreeing(self._prompt_calls(self.prompt_tokens, peers, device))
        times = time_interleaved(calls, device, wall=True, rounds=3, warm_up=False)
        return Result({name: time / 1e3 for name, time in times.items()}, notes=notes)

    def selection(
        self, batch: int, context: int, peers: tuple[str, ...], device: torch.device
    ) -> Result:
        pool_size, top_k = self.block.pool_size, self.block.top_k
        pools, kept = context // pool_size, top_k // pool_size
        sets = torch.randn(rotation_size(4 * batch * pools), batch, pools, device=device).unbind()
        positions = torch.full((batch,), context - 1, dtype=torch.int32, device=device)
        ours = partial(dsa.select_tokens, positions=positions, top_k=top_k, pool_size=pool_size)
        chosen = sets[0].gather(1, ours(sets[0])[:, :top_k:pool_size].long() // pool_size)
        best = sets[0].topk(kept).values
        assert torch.equal(chosen.sort(descending=True).values, best), "it selects other pools"

        calls: dict[str, list[Call]] = {OURS: [partial(ours, scores) for scores in sets]}
        orders = {"sorted": True, "unsorted": False} if "eager" in peers else {}
        for name, order in orders.items():
            calls[name] = [partial(torch.topk, scores, kept, sorted=order) for scores in sets]
        times = time_interleaved(calls, device)
        keep_fastest(times, orders, "eager")
        return Result(times)

    def cache_size(self, context: int, device: torch.device) -> Result:
        page_size = self.block.page_size
        cache = self.block.layer(device).new_cache(context // page_size, page_size)
        parts = {name: tensor.nbytes / 1e6 for name, tensor in cache._asdict().items()}
        return Result({OURS: sum(parts.values()), **parts})

    def scratch(self, tokens: int, peers: tuple[str, ...], device: torch.device) -> Result:
        """Measures a prompt's peak allocation beyond its input, output and cache."""
        with_eager = "eager" in peers and tokens <= self.prompt_tokens
        calls = self._prompt_calls(tokens, ("eager",) * with_eager, device)
        peaks = {name: peak_memory(call, device).values[OURS] for name, (call,) in calls.items()}
        return Result(peaks, shares_of=["eager"] * with_eager)

    def cases(self, peers: tuple[str, ...], device: torch.device) -> Iterator[Case]:
        place = "GPU" if device.type == "cuda" else "CPU"
        for title, name, measure in (
            ("DSA block, one step", "step", self.step),
            ("DSA top-k selection", "select_tokens", self.selection),
        ):
            for batch in self.batches:
                for context in self.contexts:
                    case = f"{name}, batch {batch}, {_short(context)} context"
                    run = partial(measure, batch, context, peers, device)
                    yield Case(f"{title} on the {place}, µs", case, run)
        case = f"prompt, {_short(self.prompt_tokens)} tokens"
        run = partial(self.prompt, peers, device)
        yield Case(f"DSA block, a prompt on the {place}, ms", case, run)
        for context in self.contexts:
            run = partial(self.cache_size, context, device)
            yield Case("Cache of a DSA block, MB", f"cache, {_short(context)} tokens", run)
        for tokens in self.contexts if device.type == "cuda" else ():
            run = partial(self.scratch, tokens, peers, device)
            yield Case("Peak scratch of a DSA prompt, MB", f"scratch, {_short(tokens)} tokens", run)


def _short(tokens: int) -> str:
    return str(tokens) if tokens % 1024 else f"{tokens // 1024}k"


def cases(options: Options) -> Iterator[Case]:
    if options.gpu is not None:
        yield from Suite().cases(options.peers, options.gpu)
