"""Back ends as fixtures. A test that takes `device` runs once on each that this machine has."""

import pytest
import torch
from hypothesis import HealthCheck, settings

from helpers import HAS_GPU
from spotweld import _models, check
from spotweld._blocks import speed
from spotweld._core import native
from spotweld._patching import known

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

CPU_BACKENDS = ["avx512", "avx2", "baseline"]
BEST_CPU_BACKEND = native.export("cpu_backend")()
CUDA_BACKENDS = [pytest.param(name, marks=pytest.mark.cuda) for name in ("tuned", "portable")]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the long forms of the CPU tests")


@pytest.fixture
def full(request):
    """Whether a test that has a short form for the CPU should run its long one."""
    return request.config.getoption("--full")


def limit_backend(name):
    native.export("limit_backend")(name)
    speed._has_wgmma.cache_clear()


def _use(name):
    on_cpu = name in CPU_BACKENDS
    active = native.export("cpu_backend") if on_cpu else lambda: native.export("cuda_backend")(0)
    before = active()
    limit_backend(name)
    try:
        if active() != name:
            pytest.skip(f"this machine has no {name} back end")
        yield torch.device("cpu" if on_cpu else "cuda:0")
    finally:
        limit_backend(before)


@pytest.fixture(params=CPU_BACKENDS + CUDA_BACKENDS)
def device(request, full):
    is_spare = request.param in CPU_BACKENDS and request.param != BEST_CPU_BACKEND
    if is_spare and request.node.get_closest_marker("one_cpu_backend") and not full:
        pytest.skip("the CPU back ends give the same bits, so only --full repeats this test")
    yield from _use(request.param)


@pytest.fixture(params=CUDA_BACKENDS)
def gpu(request):
    yield from _use(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def default_device(request):
    """Each kind of device on its default back end, for tests of the layers above the kernels."""
    return torch.device(request.param)


@pytest.fixture
def limit_cpu():
    """A function that caps the CPU back end and sets the thread count, until the test ends."""

    def limit(backend, threads):
        limit_backend(backend)
        torch.set_num_threads(threads)

    before = native.export("cpu_backend")(), torch.get_num_threads()
    yield limit
    limit(*before)


@pytest.fixture
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def _our_matmuls(monkeypatch):
    """Gives a model's matmuls of up to 16 rows to our kernels on every back end, fast or not."""
    # The compiler would look for this file's globals in whichever conftest.py was imported last.
    is_faster, halves, cpus = speed.is_faster, speed.HALF_DTYPES, CPU_BACKENDS
    float32 = torch.float32

    def is_taken(kernels, dtype, rows, *rest):
        takes_dtype = dtype in halves or (dtype == float32 and kernels in cpus)
        is_skinny = takes_dtype and kernels != "none" and rows is not None and rows <= 16
        return is_skinny or is_faster(kernels, dtype, rows, *rest)

    monkeypatch.setattr(speed, "is_faster", is_taken)


@pytest.fixture
def _our_attention(monkeypatch):
    """Gives a model's attention to our kernels on every back end, fast or not."""
    monkeypatch.setattr(speed, "is_attention_faster", lambda kernels, *_, **__: kernels != "none")


@pytest.fixture
def _registrations_end_with_the_test(monkeypatch):
    specs = list(_models.SPECS)
    monkeypatch.setattr(_models, "_families", dict(_models._families))
    monkeypatch.setattr(known, "_accepted", {})
    monkeypatch.setattr(known, "_checks", {})
    yield
    _models.SPECS[:] = specs


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_fault_is_left():
    """Or the next test's first call would raise it."""
    yield
    check()


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("cuda"):
            item.add_marker(pytest.mark.skip(reason="no GPU, or a CPU-only build"))


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if not HAS_GPU and (count := sum("cuda" in report.keywords for report in skipped)):
        terminalreporter.write_line(f"No usable GPU: {count} CUDA tests were skipped.", yellow=True)
