"""An accelerated model takes our matmul only where it is measured to be at least as fast."""

import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import spotweld
from helpers import HAS_WGMMA
from models import LAYERS, error, make_llm, make_tokens, run_and_count
from spotweld._blocks import speed
from spotweld._blocks.speed import is_faster

pytestmark = pytest.mark.usefixtures("_no_grad")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ARCHITECTURES = ["80", "86", "89", "90", "90a", "100", "103", "110", "120", "121"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_only_a_gpu_with_wgmma_takes_it(architecture, monkeypatch):
    """The tuned back end runs from SM90 up, but only a build for 90a has wgmma."""
    has_wgmma = architecture == "90a"
    monkeypatch.setattr(speed, "_has_wgmma", lambda gpu: has_wgmma)
    x = SimpleNamespace(is_cuda=True, is_meta=False, dtype=BF16, device=torch.device("cuda:0"))
    cases = itertools.product([BF16, FP16], [1, 16, 64, 8192], [False, True])
    kernels = speed.kernels_of(x)
    choices = {is_faster(kernels, dtype, rows, 4096, 4096, fused) for dtype, rows, fused in cases}
    assert choices == {has_wgmma}
    assert not is_faster(kernels, FP32, 1, 4096, 4096, True)
    assert (kernels == "wgmma") == has_wgmma
    assert (speed.fp8_slowdown(x) is None) == has_wgmma


@pytest.mark.parametrize(
    ("rows", "n", "k", "plain", "with_epilogue"),
    [
        (16, 50257, 770, True, True),
        (17, 50257, 768, False, False),
        (17, 768, 770, False, False),
        (64, 512, 4096, True, True),
        (64, 10240, 8192, True, True),
        (128, 1536, 4096, True, True),
        (256, 4096, 4096, True, True),
        (512, 4096, 4096, False, True),
        (4096, 512, 4096, False, True),
        (4096, 4096, 4096, True, True),
        (None, 4096, 4096, False, True),
    ],
)
def test_the_rule_on_hopper(rows, n, k, plain, with_epilogue):
    assert is_faster("wgmma", BF16, rows, n, k, False) == plain
    assert is_faster("wgmma", BF16, rows, n, k, True) == with_epilogue


@pytest.mark.parametrize(
    ("kernels", "dtype", "k", "rows"),
    [
        ("avx2", FP32, 576, range(2, 5)),
        ("avx512", FP32, 4096, range(2, 17)),
        ("avx2", BF16, 576, range(1, 17)),
        ("avx2", BF16, 4096, range(1, 17)),
        ("avx2", FP16, 4096, range(2, 17)),
        ("avx512", BF16, 576, range(1, 17)),
        ("avx512", BF16, 4096, range(1, 17)),
        ("avx512", FP16, 576, range(2, 5)),
        ("avx512", FP16, 4096, range(2, 9)),
        ("avx512", torch.float64, 4096, []),
        ("baseline", BF16, 4096, []),
        ("none", BF16, 4096, []),
    ],
    ids=str,
)
def test_the_rule_on_a_cpu(kernels, dtype, k, rows):
    taken = [m for m in (*range(65), None) if is_faster(kernels, dtype, m, 4096, k, True)]
    assert taken == list(rows)


@pytest.mark.parametrize(("kernels", "where"), [("wgmma", "GPU"), ("avx512", "CPU")])
def test_the_rule_avoids_every_clear_loss_in_the_published_tables(kernels, where):
    text = (Path(__file__).parents[3] / "docs/benchmarks.json").read_text(encoding="utf-8")
    taken = []
    for row in json.loads(text)["results"]:
        if re.fullmatch(rf"linear, \d.* {where}, µs", row["table"]):
            shape, _, dtype = row["case"].partition(", ")
            m, n, k = map(int, shape.split(" x "))
            if is_faster(kernels, FP32 if dtype == "float32" else BF16, m, n, k, False):
                taken.append(row["values"]["eager"] / row["values"]["spotweld"])
    assert len(taken) >= 8
    assert min(taken) > 0.95


@pytest.mark.parametrize("batch", [1, 2, 8, 16])
def test_a_float32_model_on_the_cpu_keeps_pytorchs_except_for_a_few_rows(batch, monkeypatch):
    monkeypatch.setattr(speed, "_cpu_kernels", lambda: "avx2")
    calls = run_and_count(spotweld.accelerate(make_llm("Llama")), make_tokens(batch, 1))[1]
    assert [block["linear"] for block in calls] == [4 if batch == 2 else 0] * LAYERS


def test_a_model_keeps_pytorchs_on_the_portable_path(gpu):
    is_tuned = spotweld._core.native.export("cuda_backend")(0) == "tuned"
    model = spotweld.accelerate(make_llm("Llama", gpu, BF16))
    calls = run_and_count(model, make_tokens(device=gpu))[1]
    assert [block["linear"] for block in calls] == [4 if is_tuned and HAS_WGMMA else 0] * LAYERS


@pytest.mark.parametrize("kernels", ["avx2", "wgmma"])
def test_a_dynamic_number_of_rows_is_compiled_once(kernels, monkeypatch):
    monkeypatch.setattr(speed, "kernels_of", lambda _: kernels)
    model = spotweld.accelerate(make_llm("Llama", dtype=BF16, num_hidden_layers=1))
    mlp = model.model.layers[0].mlp
    torch.compiler.reset()
    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend="eager")
    compiled(torch.randn(3, 256, dtype=BF16))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert error(compiled(x := torch.randn(100, 256, dtype=BF16)), mlp(x)) < 0.01
