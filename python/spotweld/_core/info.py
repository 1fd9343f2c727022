"""What `spotweld info` reports."""

import platform
from pathlib import Path

import torch

from spotweld._core import native


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def _gpu(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    try:
        backend = f"{native.export('cuda_backend')(index)} back end"
    except RuntimeError as error:
        backend = f"unusable ({error})"
    return f"{torch.cuda.get_device_name(index)}, sm_{major}{minor}, {backend}"


def describe() -> dict[str, str]:
    """The build, and the back end that each device gets."""
    build = native.BUILD
    cuda = f"CUDA {build['cuda_version']} for {build['cuda_archs']}"
    cpu_backend = native.export("cpu_backend")()
    gpus = {f"cuda:{index}": _gpu(index) for index in range(torch.cuda.device_count())}
    return {
        "spotweld": build["version"],
        "build": f"{build['compiler']}, {cuda if build['cuda_version'] else 'CPU-only'}",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cpu": f"{_cpu_name()}, {torch.get_num_threads()} threads, {cpu_backend} back end",
        **(gpus or {"cuda": "no GPU"}),
    }
