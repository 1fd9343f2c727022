"""Tries all that ties an installed Spotweld to a version of PyTorch, NumPy or TVM FFI."""

import spotweld  # isort: skip  (It must load when nothing has come before it.)

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WEIGHT = torch.randn(256, device=DEVICE)


def rows(count: int) -> Tensor:
    return torch.randn(count, 256, device=DEVICE)


def norm(x: Tensor) -> Tensor:
    return spotweld.rmsnorm(x, WEIGHT, eps=1e-6)


def assert_raises(kind: type[Exception], words: str, call: Callable[[], object]) -> None:
    try:
        call()
    except kind as error:
        if words in str(error):
            return
        raise
    raise AssertionError(f"expected a {kind.__name__} that says {words!r}")


def check_shared_runtimes() -> None:
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for name in ("libgomp", "libtvm_ffi.so"):
        copies = [path for path in mapped if Path(path).name.startswith(name)]
        assert len(copies) == 1, f"expected one {name}, got {copies}"


def check_values_and_errors() -> None:
    x = rows(4)
    torch.testing.assert_close(norm(x), torch.rms_norm(x, [256], WEIGHT, 1e-6))
    eps: Any = np.float32(1e-6)
    assert torch.equal(spotweld.rmsnorm(x, WEIGHT, eps=eps), norm(x))
    assert_raises(ValueError, "rmsnorm: weight", lambda: spotweld.rmsnorm(x, WEIGHT[:3]))
    for scheme in (spotweld.FP8_GROUP, spotweld.MXFP8, spotweld.NVFP4):
        restored = spotweld.dequantize(spotweld.quantize(x, scheme))
        assert (restored - x).norm() < 0.2 * x.norm(), scheme


def check_thread_count() -> None:
    def threads_started() -> int:
        x = torch.empty(256, 256)
        before = len(os.listdir("/proc/self/task"))
        spotweld.gelu(x)
        return len(os.listdir("/proc/self/task")) - before

    torch.set_num_threads(5)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(threads_started).result() == 4


def check_autograd() -> None:
    y = norm(rows(4).requires_grad_())
    assert_raises(RuntimeError, "inference only", y.sum().backward)


def check_tracing() -> None:
    assert "spotweld.rmsnorm" in make_fx(norm)(rows(4)).code


def check_compile() -> None:
    weight = spotweld.quantize(rows(128), spotweld.FP8_BLOCK)

    def layer(x: Tensor) -> Tensor:
        return 2 * spotweld.scaled_mm(spotweld.rmsnorm(x, WEIGHT, quant=spotweld.FP8_GROUP), weight)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for x in (rows(3), rows(20)):
        assert torch.equal(compiled(x), layer(x))
    y = torch.compile(norm, fullgraph=True, backend="aot_eager")(rows(4).requires_grad_())
    assert_raises(RuntimeError, "inference only", y.sum().backward)


if __name__ == "__main__":
    check_shared_runtimes()
    check_values_and_errors()
    check_thread_count()
    check_autograd()
    check_tracing()
    check_compile()
