"""The DSA block's part of `spotweld bench dsa`, on a block small enough for a CPU."""

import json
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from spotweld.__main__ import main
from spotweld.bench.families import FAMILIES
from spotweld.bench.families.dsa import block
from spotweld.bench.families.dsa.block import Suite
from spotweld.bench.families.dsa.config import BlockConfig
from spotweld.bench.families.dsa.pytorch_peer import PyTorchLayer
from spotweld.bench.harness.case import OURS, READ, Options

CPU = torch.device("cpu")
BLOCK = BlockConfig(
    hidden=64,
    rank=48,
    latent=32,
    heads=2,
    head_dim=16,
    index_heads=16,
    index_width=16,
    top_k=64,
    page_size=16,
    dtype=torch.float32,
)
SUITE = Suite(
    BLOCK, contexts=(128, 256), batches=(1, 3), layers=2, prompt_tokens=128, peer_chunk=32
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command on the small block, and gives its records by name."""

    def run(*arguments, device=CPU, peers=("eager",)):
        monkeypatch.setitem(FAMILIES, "dsa", lambda asked: SUITE.cases(asked.peers, device))
        path = tmp_path / "run.json"
        assert main(["bench", "dsa", *arguments, "--json", str(path), "--peers", *peers]) == 0
        return {record["case"]: record for record in json.loads(path.read_text())["results"]}

    return run


def traced(method):
    """Takes the compiler's branches without generating code, and counts the graphs."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(method, backend=counter, dynamic=False, fullgraph=True), counter


def assert_same(ours, theirs, our_cache, their_cache):
    torch.testing.assert_close(theirs, ours, atol=2e-3, rtol=0)
    assert (our_cache.latents != their_cache.latents).float().mean() < 1e-3  # Next to a tie.
    torch.testing.assert_close(their_cache.keys, our_cache.keys)
    torch.testing.assert_close(their_cache.pools, our_cache.pools)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_peer_gives_the_layers_prompt_past_the_start_of_selection(compiled):
    tokens = 3 * BLOCK.top_k
    layer, x, table = BLOCK.layer(CPU), BLOCK.inputs(tokens, CPU), BLOCK.table(1, tokens, CPU)
    positions = torch.arange(tokens, dtype=torch.int32)
    caches = [layer.new_cache(table.numel(), BLOCK.page_size) for _ in range(2)]
    chunk, counter = traced(PyTorchLayer.chunk) if compiled else (PyTorchLayer.chunk, None)
    ours = layer(x, caches[0], table, positions, torch.zeros_like(positions))
    theirs = PyTorchLayer(layer, caches[1]).prompt(
        x, table, positions, torch.empty_like(x), 32, chunk
    )
    assert_same(ours, theirs, *caches)
    assert not compiled or counter.frame_count == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_the_peer_gives_the_layers_steps_with_every_tail(compiled):
    table = BLOCK.table(3, 256, CPU)
    step, counter = traced(PyTorchLayer.step) if compiled else (PyTorchLayer.step, None)
    for layer in [BLOCK.layer(CPU), BLOCK.layer(CPU)]:
        cache = BLOCK.filled_cache(layer, table.numel())
        copy = type(cache)(*(tensor.clone() for tensor in cache))
        for ahead in range(2 * BLOCK.pool_size):
            x, positions = BLOCK.inputs(3, CPU), torch.tensor([0, 64, 248]).int() + ahead
            ours = layer(x, cache, table, positions)
            theirs = step(PyTorchLayer(layer, copy), x, table, positions)
            torch.testing.assert_close(theirs, ours, atol=2e-3, rtol=0)
        assert_same(ours, theirs, cache, copy)
    assert not compiled or counter.frame_count == 1


def test_every_case_runs_beside_its_peer(bench, device):
    records = bench(device=device)
    on_gpu = device.type == "cuda"
    assert len(records) == 11 + 2 * on_gpu
    for name, record in records.items():
        alone = name.startswith("cache") or name == "scratch, 256 tokens"
        assert ("eager" in record["values"]) != alone, record
        assert (READ in record["values"]) == (on_gpu and name.startswith("step"))
        assert not any("left out" in note for note in record["notes"]), record
    assert records["cache, 256 tokens"]["values"][OURS] == pytest.approx(256 * (32 + 144) / 1e6)


def test_a_filter_builds_only_its_case(bench, monkeypatch):
    built, build = [], BlockConfig.layer
    monkeypatch.setattr(BlockConfig, "layer", lambda *args: built.append(1) or build(*args))
    (record,) = bench("--filter", "step, batch 1, 256", peers=()).values()
    assert list(record["values"]) == [OURS]
    assert len(built) == SUITE.layers


def test_a_peer_that_selects_other_pools_is_left_out(monkeypatch):
    select = PyTorchLayer._select
    monkeypatch.setattr(PyTorchLayer, "_select", lambda f, q, w, at: select(f, q, -w, at))
    result = SUITE.step(3, 256, ("eager",), CPU)
    assert list(result.values) == [OURS]
    assert result.notes[0].startswith("eager left out: it differs")


def test_rounding_to_bfloat16_passes_the_check():
    suite = replace(SUITE, block=replace(BLOCK, dtype=torch.bfloat16))
    assert "eager" in suite.step(3, 256, ("eager",), CPU).values
    assert "eager" in suite.prompt(("eager",), CPU).values


def test_the_real_cases_have_names_that_a_filter_tells_apart():
    cases = list(block.cases(Options(("eager",), torch.device("cuda"))))
    assert len(cases) == 19
    for case in cases:
        assert sum(case.name in f"{other.table}: {other.name}" for other in cases) == 1


def test_a_real_step_reads_weights_pools_and_selected_latents():
    layer = BlockConfig().layer(torch.device("meta"))
    weights = 238.25 * 2**20 + 4 * (1536 + 512 + 6 * 128)
    assert BlockConfig().step_bytes(layer, 16, 32768) == weights + 16 * (8192 * 256 + 2048 * 512)
