"""Times vLLM, which runs the model in each precision in a process of its own.

An engine takes over a minute to start, mostly on the CPU, so they start side by side. Once the last
is ready, they measure in turn on an otherwise idle GPU, and end. Only then is there room for
Spotweld's model: at the longest context, one model and its cache fill half of an H100.
"""

import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from spotweld.bench.families.generate import vllm_engine
from spotweld.bench.families.generate.timing import Workload, prefill_ms, step_ms
from spotweld.bench.families.models.architectures import Qwen3
from spotweld.bench.harness.case import VLLM, Result
from spotweld.bench.harness.peers import left_out

_PATIENCE_SECONDS = 240
_ROUNDS = 2
"""Its prefix cache makes a round cheap, even where Spotweld has time for only one."""
_SPARE_TOKENS = 256
"""The room in a sequence after its prompt."""
_ENVIRONMENT = {
    # The engine stays in its process and off the network, as the model is only a configuration.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    # These skip compiling what greedy decoding at a few sizes does not use.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "VLLM_LOGGING_LEVEL": "WARNING",
}


def _keywords(model: Qwen3, works: Sequence[Workload]) -> dict[str, Any]:
    """vLLM keeps its defaults, but takes only the memory and the graphs that the work needs."""
    tokens = max(work.batch * (work.context + _SPARE_TOKENS) for work in works)
    token_bytes = 4 * model.layers * model.kv_heads * model.head_dim
    return {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        # This FP8 has a scale for each tensor. It is faster than vLLM's FP8 in blocks.
        "quantization": "fp8" if works[0].fp8 else None,
        "max_model_len": max(work.context for work in works) + _SPARE_TOKENS,
        "max_num_seqs": 64,
        "kv_cache_memory_bytes": (tokens + 4096) * token_bytes,
        "gpu_memory_utilization": 0.05,  # With the cache's size given, this need only be free.
        "compilation_config": {"cudagraph_capture_sizes": sorted({work.batch for work in works})},
    }


class _Engine:
    """A process of `vllm_engine.py`. After a failure it is stopped, and each call repeats why."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        command = [sys.executable, "-P", vllm_engine.__file__, json.dumps(keywords)]
        pipe, environment = subprocess.PIPE, _ENVIRONMENT | dict(os.environ)
        self._process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
        self._answer: dict[str, Any] = {}

    def wait(self) -> None:
        """Waits until the engine has started, or has done what it was last asked."""
        if not select.select([self._process.stdout], [], [], _PATIENCE_SECONDS)[0]:
            self._answer = {"error": f"it gave no answer in {_PATIENCE_SECONDS} s"}
        elif line := self._process.stdout.readline():
            self._answer = json.loads(line)
        else:
            self._answer = {"error": f"it ended with status {self._process.wait()}"}
        if "error" in self._answer:
            self.close()

    def __call__(self, prompts: Tensor, count: int) -> float:
        if "error" not in self._answer:
            with suppress(BrokenPipeError):  # `wait` finds out why.
                self._process.stdin.write(f"{json.dumps([prompts.tolist(), count])}\n".encode())
                self._process.stdin.flush()
            self.wait()
        if "error" in self._answer:
            raise RuntimeError(self._answer["error"])
        return float(self._answer["seconds"])

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


def _timed(engine: _Engine, work: Workload, model: Qwen3) -> Result:
    timer = step_ms if work.steps else prefill_ms
    try:
        return Result(timer({VLLM: engine}, replace(work, rounds=_ROUNDS), model.vocabulary))
    except (AssertionError, RuntimeError) as error:
        return Result({}, notes=[left_out(VLLM, error)])


def _save_config(model: Qwen3, folder: str) -> None:
    config = model.config()
    config.update({"architectures": ["Qwen3ForCausalLM"], "dtype": "bfloat16"})
    config.save_pretrained(folder)


def measure(model: Qwen3, works: Sequence[Workload]) -> dict[Workload, Result]:
    """Returns vLLM's time for each workload, or a note of why it has none."""
    results = {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        _save_config(model, folder)
        engines = {}
        for fp8 in {work.fp8 for work in works}:
            keywords = _keywords(model, [work for work in works if work.fp8 == fp8])
            engines[fp8] = stack.enter_context(closing(_Engine(keywords | {"model": folder})))
        for engine in engines.values():
            print("    Waiting for an engine of vLLM to start.", file=sys.stderr, flush=True)
            engine.wait()
        for work in works:
            results[work] = result = _timed(engines[work.fp8], work, model)
            # This is all that is left of the time if Spotweld's side of the case fails.
            for line in result.notes or [f"{VLLM}: {result.values[VLLM]:.2f} ms"]:
                print(f"    {work}, {line}", file=sys.stderr, flush=True)
    return results
