"""The CPU's threads: how many there are, in a forked child, and on small stacks.

Each test runs one of the programs here in a new process, as it needs a fresh OpenMP runtime.
"""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch


def run_alone(program, **environment):
    command = [sys.executable, "-c", f"import test_threads; test_threads.{program.__name__}()"]
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment |= {"OMP_WAIT_POLICY": "passive", "PYTHONPATH": paths}
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def in_forked_child(function):
    if (child := os.fork()) == 0:
        signal.alarm(120)
        function()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "the child failed or hung"


def threads_started_by(function):
    before = set(os.listdir("/proc/self/task"))
    function()
    return len(set(os.listdir("/proc/self/task")) - before)


def every_operator():
    """A function that calls them all, with no loop of PyTorch's that could go parallel."""
    import spotweld
    from operators import OPERATORS

    calls = [(op.function, op.make(op.sizes.large, torch.bfloat16, "cpu")) for op in OPERATORS]
    codes = spotweld.quantize(torch.randn(256, 1024), spotweld.FP8_ROW)
    return lambda: [
        *(function(**arguments) for function, arguments in calls),
        spotweld.to_e4m3fnuz(codes),
        spotweld.precompute_rope_embeddings(4, 8),
        spotweld.precompute_rope_embeddings(512, 128),
    ]


def assert_same_results(actual, expected):
    from helpers import assert_same_bits

    torch.set_num_threads(1)  # Or PyTorch's own comparison would hang in a forked child.
    assert_same_bits(actual, expected)


def count_threads():
    call_all = every_operator()
    for count in (1, 5):
        torch.set_num_threads(count)
        assert in_new_thread(lambda: threads_started_by(call_all)) == count - 1


def test_a_new_thread_follows_set_num_threads():
    run_alone(count_threads)


def fork_twice():
    torch.set_num_threads(3)
    call_all = every_operator()
    expected = call_all()

    def child():
        assert threads_started_by(call_all) == 3
        in_forked_child(lambda: assert_same_results(call_all(), expected))
        assert_same_results(call_all(), expected)

    in_forked_child(child)


def test_a_forked_child_and_its_own_child_run_every_operator_on_several_threads():
    run_alone(fork_twice)


def fork_before_the_import():
    torch.set_num_threads(3)
    x = torch.randn(36, 1024)  # Large enough for several threads.
    expected = x.softmax(-1)

    def child():
        assert "spotweld" not in sys.modules
        import spotweld

        actual = spotweld.softmax(x)
        torch.set_num_threads(1)
        torch.testing.assert_close(actual, expected)

    in_forked_child(child)


def test_a_forked_child_may_be_the_first_to_import_the_package():
    run_alone(fork_before_the_import)


def call_on_a_small_stack():
    torch.set_num_threads(3)
    call_all = every_operator()
    expected = call_all()
    threading.stack_size(128 * 1024)
    assert_same_results(in_new_thread(call_all), expected)


def test_every_operator_runs_on_stacks_of_128_kb():
    run_alone(call_on_a_small_stack, OMP_STACKSIZE="128K")
