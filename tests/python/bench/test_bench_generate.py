"""`spotweld bench generate`, on small models and with a stand-in for vLLM."""

import gc
import json
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from spotweld.__main__ import main
from spotweld.bench.families import FAMILIES
from spotweld.bench.families.generate import suite, timing, vllm_peer
from spotweld.bench.families.generate.models import Caller, Models, SmolLM2, weight_bytes
from spotweld.bench.families.generate.timing import Workload
from spotweld.bench.families.models.architectures import Qwen3
from spotweld.bench.harness.case import OURS, PEERS, READ, VLLM, Options, Result

CPU = torch.device("cpu")
QWEN = Qwen3(layers=2, width=128, heads=2, kv_heads=1, ffn_width=256, vocabulary=512)
BF16, FP8 = Workload(2, 8, steps=4), Workload(1, 8, steps=4, fp8=True)
PREFILL = Workload(1, 16, steps=0)

VLLM_STAND_IN = """
import json, os, time
from pathlib import Path
from types import SimpleNamespace as SamplingParams

HERE, clock = Path(__file__).parent, [0.0]
time.perf_counter = lambda: clock[0]


def note(**event):
    with open(HERE / "events", "a") as events:
        print(json.dumps(event | {"pid": os.getpid()}), file=events)


class LLM:
    def __init__(self, model, quantization=None, **keywords):
        print("A line of vLLM's log.")
        config = json.loads(Path(model, "config.json").read_text())
        self.fp8, self.seen = quantization == "fp8", []
        self.fail("start")
        time.sleep(0.3 * self.fp8)
        note(kind="ready", config=config, keywords=keywords)

    def fail(self, when):
        if self.fp8:
            exec(os.environ.get(f"FAULT_AT_{when}", ""))

    def generate(self, requests, options, use_tqdm):
        self.fail("generate")
        note(kind="generate")
        step = 0.004 if self.fp8 else 0.006
        clock[0] += 0.1 * (requests not in self.seen) + step * options.max_tokens
        self.seen.append(requests)
        output = SamplingParams(token_ids=[0] * options.max_tokens)
        return [SamplingParams(outputs=[output]) for _ in requests]
"""


@pytest.fixture(autouse=True)
def _quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def vllm_events(tmp_path, monkeypatch):
    """Gives new processes a vLLM with a clock of its own, and returns a reader of what it did."""
    (tmp_path / "vllm.py").write_text(VLLM_STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return lambda: [json.loads(line) for line in (tmp_path / "events").read_text().splitlines()]


def have_ended(events):
    return not any(os.path.exists(f"/proc/{event['pid']}") for event in events)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command on every row, made small, and gives the records."""
    call = Caller.__call__

    def steady(caller, prompts, count, **options):
        """The difference between two calls this short would be noise."""
        assert call(caller, prompts, count, **options) > 0
        return 0.05 + 0.002 * count

    monkeypatch.setattr(Caller, "__call__", steady)

    def small(row):
        model = QWEN if isinstance(row.model, Qwen3) else SmolLM2(layers=1, vocabulary=512)
        work = replace(row.work, context=row.work.context // 64, steps=min(row.work.steps, 4))
        return replace(row, model=model, work=replace(work, batch=min(work.batch, 3), rounds=1))

    def run(*arguments, device=CPU, peers=("eager", VLLM)):
        def cases(options):
            options = replace(options, peers=peers, gpu=device if device.type == "cuda" else None)
            return suite.cases_of([small(row) for row in suite.ROWS], options)

        monkeypatch.setitem(FAMILIES, "generate", cases)
        path = tmp_path / "run.json"
        assert main(["bench", "generate", *arguments, "--json", str(path)]) == 0
        return json.loads(path.read_text())["results"]

    return run


@pytest.mark.models
def test_every_case_runs_and_vllm_has_ended_before_a_model_is_built(
    bench, vllm_events, default_device, monkeypatch
):
    built = []

    def build(architecture, device):
        assert have_ended(vllm_events())
        built.append(device.type)
        return Models(architecture, device)

    monkeypatch.setattr(suite, "Models", build)
    records = bench(device=default_device)
    assert built == [default_device.type, "cpu"]
    read = {READ} if default_device.type == "cuda" else set()
    assert [set(record["values"]) - {OURS} for record in records] == [
        *[{suite.LATER}] * 2,
        {"eager", VLLM},
        {suite.GREEDY},
        {"eager", VLLM, *read},
        *[{"eager", VLLM}] * 2,
        {"eager", VLLM, *read},
        *[{"eager"}] * 2,
    ]
    assert [r["values"][VLLM] for r in records if VLLM in r["values"]] == pytest.approx(
        [106, 6, 6, 6, 4]
    )
    assert [r["values"][OURS] for r in records[:6]] == pytest.approx([58, 58, 52, 2, 2, 2])
    assert all("the stock model gives spotweld's tokens" in r["notes"][0] for r in records)


def test_a_filter_starts_only_the_engines_that_its_cases_need(bench, vllm_events):
    (record,) = bench("--filter", "Prefill", peers=(VLLM,))
    assert list(record["values"]) == [OURS, VLLM]
    assert len({event["pid"] for event in vllm_events()}) == 1


def test_no_engine_is_timed_until_all_have_started(vllm_events, capfd):
    results = vllm_peer.measure(QWEN, [PREFILL, BF16, FP8])
    assert [result.values[VLLM] for result in results.values()] == pytest.approx([106, 6, 4])
    events = vllm_events()
    assert [event["kind"] for event in events[:3]] == ["ready", "ready", "generate"]
    for config in (event["config"] for event in events[:2]):
        assert (config["hidden_size"], config["dtype"]) == (QWEN.width, "bfloat16")
        assert config["architectures"] == ["Qwen3ForCausalLM"]
    sizes = [e["keywords"]["compilation_config"]["cudagraph_capture_sizes"] for e in events[:2]]
    assert sorted(sizes) == [[1], [1, 2]]
    printed = capfd.readouterr()
    assert printed.out == ""
    assert "batch 1, context 8, FP8, vllm: 4.00 ms" in printed.err


@pytest.mark.parametrize(
    ("when", "fault", "reason"),
    [
        ("start", "raise MemoryError('no room')", "MemoryError: no room"),
        ("start", "os._exit(3)", "it ended with status 3"),
        ("generate", "os._exit(4)", "it ended with status 4"),
        ("generate", "time.sleep(60)", "it gave no answer in 3 s"),
    ],
)
def test_an_engine_that_fails_is_left_out(when, fault, reason, vllm_events, monkeypatch):
    monkeypatch.setenv(f"FAULT_AT_{when}", fault)
    if "sleep" in fault:
        monkeypatch.setattr(vllm_peer, "_PATIENCE_SECONDS", 3)
    *failed, other = vllm_peer.measure(QWEN, [FP8, replace(FP8, batch=2), BF16]).values()
    assert failed == [Result({}, notes=[f"vllm left out: {reason}"])] * 2
    assert other.values == {VLLM: pytest.approx(6)}
    assert have_ended(vllm_events())


@pytest.mark.parametrize("ahead", [0, 1, 4])
def test_streamed_steps_leave_out_the_prefill_and_any_running_ahead(ahead, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def generate(prompts, count, streamer):
        streamer.put(prompts)
        start = clock.now
        for token in range(count):
            clock.now = start + 3.5 + 0.012 * min(token + ahead, count - 1)
            streamer.put(prompts[:, 0])

    assert timing.streamed_step_ms({OURS: generate}, BF16, 10) == {OURS: pytest.approx(12)}


@torch.no_grad()
def test_the_models_share_their_weights_and_wrong_tokens_are_caught():
    models = Models(QWEN, CPU)
    ours = Caller(models.accelerated())
    addresses = [[w.data_ptr() for w in m.parameters()] for m in (models.stock, ours.model)]
    assert addresses[0] == addresses[1]
    ours(BF16.prompts(QWEN.vocabulary), 16)
    assert "of its best logits" in models.check(ours)
    ours.text = torch.randint_like(ours.text, QWEN.vocabulary)
    with pytest.raises(AssertionError, match="the stock model gives spotweld's tokens"):
        models.check(ours)


def test_the_default_sizes_are_the_published_models():
    meta = torch.device("meta")
    assert SmolLM2().build(meta).num_parameters() == 134_515_008
    assert weight_bytes(Qwen3().build(meta)) == 2 * (8_190_735_360 - 151936 * 4096)


def test_without_a_gpu_only_the_cpu_cases_are_left():
    assert [case.table for case in suite.cases(Options(PEERS, None))] == [suite.ON_CPU] * 2
