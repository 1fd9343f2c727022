"""Where the sampler's randomness comes from, and what it does with bad options."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch

import spotweld
from draws import assert_exact_draws, fits
from helpers import DTYPES, short_name
from spotweld.sampling import _generator

SAMPLERS = {
    "sample": lambda logits, **keywords: spotweld.sample(logits, top_p=0.99, **keywords),
    "sample_with_info": lambda *logits, **keywords: spotweld.sample_with_info(*logits, **keywords)[
        0
    ],
    "top_k_sampling": lambda logits, **keywords: spotweld.top_k_sampling(logits, 50, **keywords),
    "top_p_sampling": lambda logits, **keywords: spotweld.top_p_sampling(logits, 0.9, **keywords),
}
every_sampler = pytest.mark.parametrize("draw", SAMPLERS.values(), ids=SAMPLERS)


@every_sampler
def test_it_follows_pytorch_s_generators(draw, default_device):
    logits = torch.zeros(16, 1000, device=default_device)
    torch.manual_seed(7)
    first, second = draw(logits), draw(logits)
    assert not torch.equal(first, second)
    assert len(first.unique()) > 8
    torch.manual_seed(7)
    generator = torch.Generator(default_device).manual_seed(7)
    assert torch.equal(draw(logits, generator=generator), first)
    assert torch.equal(draw(logits, generator=generator), second)
    assert torch.equal(draw(logits), first)


@every_sampler
def test_compiled_calls_draw_afresh(draw, default_device):
    torch.compiler.reset()
    twice = torch.compile(lambda x: torch.stack([draw(x), draw(x)]), fullgraph=True, dynamic=True)
    logits = torch.zeros(16, 1000, device=default_device)
    assert len(torch.cat([twice(logits), twice(logits)]).unique(dim=0)) == 4


@every_sampler
def test_compiled_calls_follow_their_generator(draw, default_device):
    def twice(logits, generator):
        return torch.stack([draw(logits, generator=generator) for _ in range(2)])

    torch.compiler.reset()
    function = torch.compile(twice, fullgraph=True, backend="aot_eager")
    logits = torch.zeros(16, 1000, device=default_device)
    for seed in (1, 2):
        ours, twin = (torch.Generator(default_device).manual_seed(seed) for _ in range(2))
        for _ in range(2):
            assert torch.equal(function(logits, ours), twice(logits, twin))


def test_a_compiled_call_takes_new_numbers(default_device):
    torch.compiler.reset()
    function = torch.compile(spotweld.sample, fullgraph=True, dynamic=True)
    logits = torch.randn(16, 1000, device=default_device)
    for step in range(3):
        options = {"top_k": 20 + step, "seed": 5 + step, "offset": 9 + step, "top_p": 0.9}
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert torch.equal(function(logits, **options), spotweld.sample(logits, **options))


@every_sampler
def test_a_replayed_graph_draws_afresh(draw, gpu):
    logits = torch.zeros(1, 32000, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ids = draw(logits)

    def replays():
        torch.manual_seed(1)
        return [(graph.replay(), ids.item())[1] for _ in range(100)]

    assert len(set(replays())) > 90
    assert replays() == replays()


def seed_from_rand(device, generator=None):
    return torch.rand(2, device=device, generator=generator).view(torch.int64)[0]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("seed", [3, 2**64 - 5])
def test_the_key_is_what_torch_rand_would_give(seed, threads, default_device, monkeypatch):
    monkeypatch.setattr(_generator, "_is_only_thread", lambda: threads == 1)
    logits = torch.zeros(16, 1000, device=default_device)
    ours, twin = (torch.Generator(default_device).manual_seed(seed) for _ in range(2))
    for _ in range(50):
        expected = spotweld.sample(logits, seed=seed_from_rand(default_device, twin), offset=0)
        assert torch.equal(spotweld.sample(logits, generator=ours), expected)
    assert torch.equal(ours.get_state(), twin.get_state())


def test_a_graph_draws_what_eager_calls_would(gpu):
    logits = torch.randn(16, 1000, device=gpu)
    ours, twin = (torch.Generator(gpu).manual_seed(2**63 + 9) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    graph.register_generator_state(ours)
    with torch.cuda.graph(graph):
        ids = spotweld.sample(logits, generator=ours)
    for _ in range(3):
        graph.replay()
        assert torch.equal(ids, spotweld.sample(logits, generator=twin))


@every_sampler
def test_an_eager_call_s_key_takes_no_launch(draw, gpu, monkeypatch):
    logits = torch.zeros(16, 1000, device=gpu)
    monkeypatch.setattr(_generator, "_is_only_thread", lambda: True)
    monkeypatch.delattr(torch, "rand")
    assert len(draw(logits).unique()) > 8


def test_a_thread_that_threading_did_not_start_counts_too():
    program = """
import _thread, queue, time
from spotweld.sampling._generator import _is_only_thread
assert _is_only_thread()
started = queue.SimpleQueue()
_thread.start_new_thread(lambda: (started.put(True), time.sleep(60)), ())
started.get()
assert not _is_only_thread()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_row_s_seed_goes_with_it(device):
    logits = 0.1 * torch.randn(4, 32000, device=device)
    seeds, order = torch.tensor([[1, 2, 3, 4], [2, 0, 3, 1]], device=device)
    ids = spotweld.sample(logits, seed=seeds, offset=0)
    assert torch.equal(spotweld.sample(logits[order], seed=seeds[order], offset=0), ids[order])
    assert (
        len(spotweld.sample(logits[0].expand(9, -1), seed=seeds[0].expand(9), offset=0).unique())
        == 1
    )


@pytest.mark.parametrize("seed", [0, 2**63 + 5, -3, np.int64(8)])
def test_one_seed_gives_each_row_a_subsequence(seed, device):
    logits = torch.randn(3, 2, 3, 2, 3, 100, device=device).permute(4, 3, 2, 1, 0, 5)
    signed = (int(seed) + 2**63) % 2**64 - 2**63
    ids = spotweld.sample(logits, seed=seed, offset=11, top_p=0.7)
    assert assert_exact_draws(ids, logits, signed, 11, top_p=0.7) > 0.9
    key = {"seed": torch.tensor(signed, device=device), "offset": torch.tensor(11, device=device)}
    assert torch.equal(spotweld.sample(logits.contiguous(), **key, top_p=0.7), ids)


@pytest.mark.parametrize("varied", ["seed", "offset"])
def test_neighbouring_keys_are_independent(varied, device):
    steps = torch.arange(40_000, device=device)
    key = {"seed": steps * 0, "offset": steps * 0, varied: steps}
    ids = spotweld.sample(torch.zeros(10, device=device).expand(40_000, -1), **key)
    assert fits(10 * ids[::2] + ids[1::2], torch.full((100,), 0.01))


def test_the_two_shorthands(default_device):
    logits = 3 * torch.randn(200, 500, device=default_device)
    ks = torch.randint(1, 99, (200,), device=default_device)

    def seeded(function, *arguments, **keywords):
        torch.manual_seed(2)
        return function(logits, *arguments, **keywords)

    for k, p, t in [(5, 0.6, 1.7), (ks, ks / 100, ks / 50)]:
        expected = seeded(spotweld.sample, top_k=k, temperature=t)
        assert torch.equal(seeded(spotweld.top_k_sampling, k, t), expected)
        expected = seeded(spotweld.sample, top_p=p, temperature=t)
        assert torch.equal(seeded(spotweld.top_p_sampling, p, t), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_option_tensors_of_every_dtype(dtype, device):
    logits = torch.randn(100, 300, device=device)
    numbers = {"temperature": 0.75, "top_p": 0.875, "min_p": 0.125, "top_k": 40, "offset": 6}
    tensors = {
        name: torch.full((100,), value, device=device).to(dtype if value < 1 else torch.int32)
        for name, value in numbers.items()
    }
    expected = spotweld.sample(logits, seed=4, **numbers)
    assert torch.equal(spotweld.sample(logits, seed=4, **tensors), expected)


@pytest.mark.parametrize(
    ("name", "bad"),
    [("temperature", value) for value in (-1e-9, math.nan, -math.inf)]
    + [(name, value) for name in ("top_p", "min_p") for value in (-0.1, 1.1, math.nan)],
)
def test_an_option_out_of_range(name, bad, device):
    logits = torch.randn(3, 5000, device=device)
    with pytest.raises(ValueError, match=f"^sample: {name} must be .*, got {bad}"):
        spotweld.sample(logits, **{name: bad})
    option = torch.tensor([0.5, bad, 0.5], device=device)
    ids, _, valid = spotweld.sample_with_info(logits, seed=1, offset=0, **{name: option})
    expected = spotweld.sample(logits, seed=1, offset=0, **{name: 0.5})
    assert valid.tolist() == [True, False, True]
    assert torch.equal(ids, expected * valid)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: spotweld.sample(x, top_k=torch.tensor([5])), r"top_k shape must be \[3\]"),
        (lambda x: spotweld.sample(x, top_p=torch.ones(3, 1)), r"top_p shape must be \[3\]"),
        (lambda x: spotweld.sample(x, top_k=2.5), "top_k must be an integer or a tensor"),
        (lambda x: spotweld.sample(x, top_p=None), "top_p must be a number or a tensor"),
        (lambda x: spotweld.sample(x, seed=2**64), "seed must be within 64 bits"),
        (lambda x: spotweld.sample(x, seed=1), "offset must be given with a seed.* the step"),
        (lambda x: spotweld.sample_with_info(x, seed=x[:, 0].long()), "offset must be given"),
        (lambda x: spotweld.sample(x, offset=1), "seed must be given with an offset"),
        (lambda x: spotweld.sample(x, seed=1, generator=torch.Generator()), "generator must be No"),
        (
            lambda x: spotweld.sample(x, generator=5),
            "generator must be a Generator on cpu, got int",
        ),
        (lambda x: spotweld.sample(x[:, :0]), "logits width must be from 1 to 16777216, got 0"),
        (lambda x: spotweld.sample(x[0, 0].expand(2**24 + 1)), "logits width must be from 1"),
        (lambda x: spotweld.sample(x[0, 0]), "logits rank must be at least 1"),
        (lambda x: spotweld.sample_with_info(x, out=x), "out must be a triple"),
        (lambda x: spotweld.top_p_sampling(x, 2), "^top_p_sampling: p must be from 0 to 1, got 2"),
        (lambda x: spotweld.top_k_sampling(x, x[0].long()), "^top_k_sampling: k shape"),
        (lambda x: spotweld.top_k_sampling(x, 1, -1), "^top_k_sampling: temperature must be at"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(3, 8))
