"""`spotweld bench models`, on models small enough for a CPU."""

import gc
import json
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import spotweld
from spotweld.__main__ import main
from spotweld.bench.families import FAMILIES
from spotweld.bench.families.models import suite
from spotweld.bench.families.models.architectures import Qwen3, Wan
from spotweld.bench.families.models.variants import compare
from spotweld.bench.harness.case import OURS, Options

CPU = torch.device("cpu")
WAN = Wan(layers=2, heads=1, ffn_width=256, text_width=32, text_tokens=4, grid=(2, 2, 3))
QWEN = Qwen3(
    layers=2, width=128, heads=2, kv_heads=1, ffn_width=256, vocabulary=512, prefill_tokens=24
)


@pytest.fixture(autouse=True)
def _quick_collections():
    """The benchmark collects garbage around each model, which would scan every loaded library."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def bench(monkeypatch, tmp_path, capsys):
    """Runs the command on the small models, and gives its JSON and what it printed."""

    def run(*arguments, device=CPU, peers=("eager",)):
        def cases(options):
            gpu = device if device.type == "cuda" else None
            return suite.cases_of([WAN, QWEN], replace(options, gpu=gpu))

        monkeypatch.setitem(FAMILIES, "models", cases)
        path = tmp_path / "run.json"
        assert main(["bench", "models", *arguments, "--json", str(path), "--peers", *peers]) == 0
        return json.loads(path.read_text()), capsys.readouterr().out

    return run


@pytest.fixture
def built(monkeypatch):
    """Weak references to the stock models that get built. No two may be alive at once."""
    models = []

    def build(original, architecture, device):
        assert not any(model() for model in models)
        model = original(architecture, device)
        models.append(weakref.ref(model))
        return model

    for kind in (Wan, Qwen3):
        monkeypatch.setattr(kind, "build", lambda *args, f=kind.build: build(f, *args))
    return models


def test_every_case_runs_and_shows_its_ratios(bench, built, default_device):
    content, printed = bench(device=default_device)
    on_gpu = default_device.type == "cuda"
    assert len(built) == 2
    assert len(content["results"]) == 7 + 5 * on_gpu
    for record in content["results"]:
        table, values = record["table"], record["values"]
        (row,) = [
            line
            for line in printed.split(f"### {table}\n")[1].split("###")[0].splitlines()
            if line.startswith("|") and line.split("|")[1].strip() == record["case"]
        ]
        if "FP8 linears" in table:
            assert 0.5 < values[OURS] / values["BF16"] < 0.52
            assert f" {values[OURS] / values['BF16']:.1%} |" in row
        elif "Peak memory" in table:
            assert f" {values[OURS] / values['eager']:.1%} |" in row
        else:
            assert set(values) == {OURS, "eager"}
            assert "differs from the stock model by" in record["notes"][0]
            shown = [float(cell.strip()[:-1]) for cell in row.split("|") if cell.endswith("x ")]
            assert shown == pytest.approx([values["eager"] / values[OURS]], abs=0.006)


@pytest.fixture
def accelerations(monkeypatch):
    """The keywords of each call of `accelerate`, which leaves the model as it is."""
    calls = []
    monkeypatch.setattr(spotweld, "accelerate", lambda model, **kw: calls.append(kw) or model)
    return calls


def test_a_filter_builds_only_what_its_cases_need(bench, built, accelerations):
    content, _ = bench("--filter", f"ms: {QWEN}, BF16", peers=())
    assert [list(record["values"]) for record in content["results"]] == [[OURS]]
    assert (len(built), accelerations) == (1, [{}])


def test_wan_is_also_timed_with_fp8_attention(bench, accelerations):
    content, _ = bench("--filter", "FP8 attention", peers=())
    assert [record["case"] for record in content["results"]] == [f"{WAN}, FP8 with FP8 attention"]
    assert accelerations == [{"quant": spotweld.FP8_GROUP, "attention": "fp8"}]


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that `torch.compile` traces, which then run without generating code."""
    traced = []

    def backend(graph, inputs):
        traced.append(graph.graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    return traced


@pytest.mark.parametrize("architecture", [WAN, QWEN], ids=["Wan", "Qwen3"])
def test_one_compiled_graph_is_a_peer_of_every_precision(bench, graphs, architecture):
    content, printed = bench("--filter", f"ms: {architecture}", peers=("torch.compile",))
    baselines = [record["speedups_over"] for record in content["results"]]
    assert baselines == [["torch.compile"]] * (3 if architecture is WAN else 2)
    assert content["results"][0]["notes"][1].startswith("torch.compile differs")
    assert "Speed-up over torch.compile" in printed
    (graph,) = graphs
    attentions = graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    assert [node.kwargs["attn_mask"] for node in attentions] == [None, None]
    assert all(node.kwargs["is_causal"] == (architecture is QWEN) for node in attentions)


def test_a_model_that_does_not_compile_is_timed_without_that_peer(bench, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", fail)
    content, _ = bench("--filter", f"ms: {QWEN}, BF16", peers=("torch.compile",))
    (record,) = content["results"]
    assert list(record["values"]) == [OURS]
    assert record["notes"][1] == "torch.compile left out: no compiler"


def test_a_model_that_does_not_fit_is_skipped(bench, monkeypatch):
    def build(architecture, device):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Wan, "build", build)
    content, printed = bench("--filter", ", BF16")
    assert {record["case"].split(",")[0] for record in content["results"]} == {Qwen3.name}
    assert f"{WAN}, BF16, as it does not fit" in printed


def test_a_missing_package_leaves_the_other_model(monkeypatch):
    monkeypatch.setattr(suite, "find_spec", lambda name: None if name == "diffusers" else name)
    names = [case.name for case in suite.cases(Options((), torch.device("cuda")))]
    assert names
    assert all(name.startswith("Qwen3-8B") for name in names)


def test_without_a_gpu_it_says_what_it_skipped(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "models"]) == 0
    assert "Skipped the GPU cases, as there is no GPU." in capsys.readouterr().out


def test_the_default_sizes_are_the_published_models():
    meta = torch.device("meta")
    assert Wan().build(meta).num_parameters() == 4_999_787_712
    assert Qwen3().build(meta).num_parameters() == 8_190_735_360


def test_wan_has_the_dtypes_of_from_pretrained(tmp_path):
    def dtypes(model):
        return {name: t.dtype for name, t in (*model.named_parameters(), *model.named_buffers())}

    model = WAN.build(CPU)
    model.save_pretrained(tmp_path)
    assert dtypes(model) == dtypes(model.from_pretrained(tmp_path, torch_dtype=torch.bfloat16))
    assert torch.get_default_dtype() == torch.float32


def test_only_a_gross_difference_is_an_error():
    stock = torch.randn(1000)
    assert compare(OURS, 1.25 * stock, stock) == "spotweld differs from the stock model by 25.00%"
    for wrong in (torch.randn(1000), torch.zeros(1000), stock * torch.nan, stock * torch.inf):
        with pytest.raises(AssertionError, match="differs from the stock model"):
            compare(OURS, wrong, stock)
