"""The `spotweld` command, and what the package does at start-up."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

import spotweld
from helpers import HAS_GPU
from spotweld.__main__ import main
from spotweld._core import native
from spotweld.bench import cli
from spotweld.bench.harness import timing
from spotweld.bench.harness.case import OURS, PEERS, Case, Result
from spotweld.bench.harness.memory_bound import time_memory_bound


@pytest.fixture(autouse=True)
def _few_calls(monkeypatch):
    """These tests are about what is timed and reported, and need no precise times."""
    monkeypatch.setattr(timing, "_MAX_SETS", 2)
    monkeypatch.setitem(timing.time_interleaved.__kwdefaults__, "rounds", 1)


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_info_follows_the_environment():
    limits = {"SPOTWELD_CPU_ISA": "baseline", "SPOTWELD_CUDA_PATH": "portable"}
    output = run_python("-m", "spotweld", "info", **limits).stdout
    assert re.search(rf"spotweld +{spotweld.__version__}\n", output)
    assert "baseline back end" in output
    unused = "CPU-only" if torch.cuda.is_available() else "no GPU"
    assert ("portable back end" if HAS_GPU else unused) in output


def test_a_misspelled_back_end_is_an_error():
    result = run_python("-m", "spotweld", "info", SPOTWELD_CPU_ISA="avx3")
    assert result.returncode == 2
    assert "SPOTWELD_CPU_ISA must be one of baseline, avx2, avx512, got avx3" in result.stderr


def test_the_first_call_needs_no_compiler_cache_or_optional_package(default_device, tmp_path):
    program = (
        "import sys, torch, spotweld\n"
        f"x = torch.tensor([1.0, 3.0], device='{default_device}')\n"
        "print(spotweld.modulated_layernorm(x, eps=0)[1].round().tolist())\n"
        "print([m for m in ('diffusers', 'matplotlib', 'torch._dynamo') if m in sys.modules])"
    )
    result = run_python("-c", program, PATH="", HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    assert result.stdout == "[-1.0, 1.0]\n[]\n", result.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and ".nv" not in path.parts]


def test_bench_writes_a_table_json_and_a_chart(tmp_path, capsys):
    files = ["--json", str(tmp_path / "run.json"), "--plot", str(tmp_path / "run.png")]
    assert main(["bench", "dit", "--filter", "CPU, µs: gate gamma", *files]) == 0
    (record,) = json.loads((tmp_path / "run.json").read_text())["results"]
    assert record["bytes_moved"] == 1920 * 3072 * 10 + 3 * 3072 * 4
    assert sorted(record["values"]) == ["copy", "eager", "spotweld"]
    output = capsys.readouterr()
    assert "| gate gamma/beta, 1920 x 3072 |" in output.out
    assert "0/1" in output.err
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_bench_gives_the_rate_of_a_matmul(tmp_path, capsys):
    case, path = "512 x 512 x 4096, float32", tmp_path / "run.json"
    assert main(["bench", "linear", "--filter", f"µs: {case}", "--json", str(path)]) == 0
    (record,) = json.loads(path.read_text())["results"]
    assert record["flops"] == 2 * 512 * 512 * 4096
    assert sorted(record["values"]) == ["eager", "spotweld"]
    assert f" {record['flops'] / record['values'][OURS] / 1e6:.3g} |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--filter", "nothing"], "no case"),
        (["--json", "no/such/folder.json"], "folder that exists"),
        (["--plot", "chart.txt"], "must end in .png"),
        (["--from", "run.json"], "--from needs --plot"),
        (["--chart", "copy-rate"], "--chart needs --plot"),
        (["norm", "--from", "run.json", "--plot", "run.svg"], "--from takes no family"),
        (["--json", "a.json", "--from", "run.json", "--plot", "run.svg"], "and no --json"),
    ],
)
def test_bench_refuses_before_it_measures(arguments, message, capsys):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.fixture
def _no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.usefixtures("_no_gpu")
@pytest.mark.parametrize(
    ("peers", "timed", "line"),
    [
        ([], ["eager"], "torch.compile, flashinfer, deep_gemm, flash_attn_3 and vllm, as the only"),
        (["--peers", "flashinfer"], [], "flashinfer, as the only peer on the CPU is eager"),
        (["--peers"], [], "eager, torch.compile, flashinfer, deep_gemm, flash_attn_3 and vllm,"),
    ],
)
def test_bench_without_a_gpu_measures_the_cpu_and_lists_the_rest(
    peers, timed, line, tmp_path, capsys
):
    case, path = "top-k 50, 1 x 151936, bfloat16, flat", tmp_path / "run.json"
    assert main(["bench", "--filter", case, "--json", str(path), *peers]) == 0
    content, output = json.loads(path.read_text()), capsys.readouterr().out
    assert [set(record["values"]) for record in content["results"]] == [{OURS, "copy", *timed}]
    assert f"| {case} |" in output
    assert "Skipped the GPU cases, as there is no GPU." in output
    assert "Skipped all of scaled_mm, random_shapes and models, where no case can run" in output
    assert f"Skipped {line}" in output
    assert re.findall(r"^Skipped (.*)\.$", output, re.M) == content["skipped"]


@pytest.mark.usefixtures("_no_gpu")
def test_bench_says_when_and_why_it_measured_nothing(tmp_path, capsys):
    assert main(["bench", "scaled_mm", "--plot", str(tmp_path / "run.svg")]) == 0
    assert "Nothing was measured.\n\nSkipped the GPU cases" in capsys.readouterr().out
    assert main(["bench", "dit", "--filter", "27280"]) == 2
    assert "Skipped the GPU cases, as there is no GPU." in capsys.readouterr().err


@pytest.mark.parametrize("cuda_version", ["13.0", ""])
def test_bench_beside_a_gpu_names_what_is_not_installed(cuda_version, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(native, "BUILD", {"cuda_version": cuda_version})
    monkeypatch.setattr(cli, "find_spec", lambda name: None)
    options, skipped = cli._options(PEERS)
    if cuda_version:
        assert options.peers == ("eager", "torch.compile")
        assert "whatever needs deep_gemm (pip install sgl-deep-gemm)" in skipped
        assert "whatever needs flash_attn_3 (pip install vllm)" in skipped
    else:
        assert options.gpu is None
        assert skipped[0] == "the GPU cases, as this build is CPU-only"


@pytest.mark.parametrize(
    ("kind", "reason"), [(AssertionError, "it is off"), (KeyError, "KeyError('it is off')")]
)
def test_bench_reports_each_case_at_once_and_fails_for_a_wrong_one_at_the_end(
    kind, reason, monkeypatch, tmp_path, capsys
):
    def wrong():
        assert "spotweld: 2.00, eager: 3.00, Speed-up: 1.50x\n    a note" in capsys.readouterr().err
        raise kind("it is off")

    def right():
        return Result({OURS: 2, "eager": 3}, notes=["a note"])

    runs = {"first": right, "second": wrong, "third": right, "unasked": right}
    cases = [Case("Norms, µs", name, run) for name, run in runs.items()]
    monkeypatch.setitem(cli.FAMILIES, "norm", lambda options: cases)
    path = tmp_path / "run.json"
    assert main(["bench", "norm", "--filter", "ir", "--filter", "second", "--json", str(path)]) == 2
    assert capsys.readouterr().err.endswith(f"were not timed:\nNorms, µs: second: {reason}\n")
    assert [row["case"] for row in json.loads(path.read_text())["results"]] == ["first", "third"]


def test_bench_times_no_wrong_result():
    def verify(function, inputs):
        output = function(**inputs)
        assert torch.equal(output, -inputs["input"]), "wrong sign"
        return output

    def run(functions):
        return time_memory_bound(
            lambda: {"input": torch.randn(64)}, functions, verify, torch.device("cpu")
        )

    result = run({OURS: torch.neg, "eager": torch.abs})
    assert (sorted(result.values), result.notes) == (["copy", OURS], ["eager left out: wrong sign"])
    with pytest.raises(AssertionError, match="wrong sign"):
        run({OURS: torch.abs})
