"""Starts two gloo ranks on loopback: for the cases in ranks_*.py, and for the example."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
TIMEOUT = 600
ENVIRONMENT = os.environ | {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}
needs_distributed = pytest.mark.skipif(
    not torch.distributed.is_available(), reason="PyTorch was built without distributed"
)


@contextmanager
def running(arguments, log, **variables):
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *arguments], env=ENVIRONMENT | variables, stdout=file, stderr=file
        )
    try:
        yield process
    finally:
        process.send_signal(signal.SIGTERM)  # torchrun passes it on to its ranks.
        process.wait()


@needs_distributed
@pytest.mark.parametrize(
    "cases", [pytest.param("tp_plan", marks=pytest.mark.models), "not tp_plan"]
)
def test_every_case_passes_on_both_ranks(cases, tmp_path):
    """They stop at the first failure, after which their collectives would not pair up."""
    arguments = ["-m", "pytest", "-xq", "-p", "no:cacheprovider", *sorted(HERE.glob("ranks_*.py"))]
    arguments += ["-k", cases]
    logs = [tmp_path / f"rank{rank}.log" for rank in range(2)]
    shared = {"RANKS_STORE": str(tmp_path / "store"), "WORLD_SIZE": "2"}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(running(arguments, log, RANK=rank, LOCAL_RANK=rank, **shared))
            for rank, log in zip("01", logs, strict=True)
        ]
        codes = [rank.wait(TIMEOUT) for rank in ranks]
    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)


@needs_distributed
def test_the_example_runs_under_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1"]
    example, log = HERE.parents[2] / "examples" / "tensor_parallel.py", tmp_path / "log"
    with running([*torchrun, example], log) as process:
        assert process.wait(TIMEOUT) == 0, log.read_text()
    errors = re.findall(r"(BF16|FP8): +(\S+)% on one rank, (\S+)% on 2", log.read_text())
    assert [name for name, *_ in errors] == ["BF16", "FP8"]
    for _, single, sharded in errors:  # In BF16 each rank rounds its own sum.
        assert float(sharded) < 1.25 * float(single)


def test_the_modules_work_without_torch_distributed():
    program = (
        "import sys, torch\n"
        "sys.modules['torch.distributed.tensor'] = None\n"
        "from spotweld.nn import QuantizedLinear, RMSNorm\n"
        "print(*QuantizedLinear(8, 4)(RMSNorm(8)(torch.ones(2, 8))).shape)\n"
    )
    assert subprocess.check_output([sys.executable, "-c", program], timeout=TIMEOUT) == b"2 4\n"
