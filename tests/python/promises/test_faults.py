"""How a bad value inside a tensor reaches the user. Each operator's tests have its own cases."""

import math
import subprocess
import sys

import pytest
import torch

import spotweld
from helpers import assert_same_bits, launches_of, raises_fault
from spotweld import dsa
from spotweld.compat import flashinfer


def gather(slots):
    return dsa.latent_gather(slots.new_zeros(4, 16, dtype=torch.uint8), slots, width=16)


def test_padding_is_no_fault(device):
    assert not gather(torch.tensor([-1, -9], device=device)).any()
    spotweld.check()


def test_a_later_call_raises_a_fault_once(gpu):
    x = torch.ones(8, device=gpu)
    gather(torch.tensor([9], device=gpu))
    torch.cuda.synchronize()
    assert spotweld.gelu(x.cpu()).all()  # The CPU's calls are not held up.
    message = "^latent_gather: slots must be below 4, got 9, in an earlier call on the GPU$"
    with pytest.raises(ValueError, match=message):
        spotweld.gelu(x)
    assert spotweld.gelu(x).all()


def test_a_later_call_keeps_the_name_of_the_operator_at_fault(gpu):
    x = torch.ones(1, 1, 8, device=gpu)
    gather(torch.tensor([9], device=gpu))
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=r"^latent_gather: slots"):
        spotweld.fused_dit_residual_layernorm_scale_shift(x, x, x)


def test_check_waits_for_every_stream(gpu):
    slots = torch.tensor([9], device=gpu)
    gather(slots * 0)
    torch.cuda.synchronize()
    with raises_fault("got 9"), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        gather(slots)


def test_a_graph_keeps_its_first_fault(gpu):
    first, second = torch.zeros(2, 1, dtype=torch.int64, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gather(first), gather(second)
    for slots, message in [((0, 7), "got 7"), ((5, 7), "got 5")]:
        first.fill_(slots[0]), second.fill_(slots[1])
        with raises_fault(message):
            graph.replay()
            graph.replay()
    first.zero_(), second.fill_(-1)
    graph.replay()
    spotweld.check()


def test_a_compiled_call_reports_too(default_device):
    compiled = torch.compile(gather, fullgraph=True, backend="aot_eager")
    with raises_fault("latent_gather: slots must be below 4, got 9"):
        compiled(torch.tensor([9], device=default_device))


def test_good_input_costs_no_launch_or_wait(gpu):
    cache, slots = torch.zeros(4, 16, dtype=torch.uint8, device=gpu), torch.arange(4, device=gpu)
    assert len(launches_of(lambda: dsa.latent_gather(cache, slots, width=16))) == 1
    torch.cuda._sleep(500_000_000)
    dsa.latent_gather(cache, slots, width=16)
    assert not torch.cuda.current_stream().query()


@pytest.mark.cuda
def test_a_fault_that_nothing_raises_is_printed_at_exit():
    program = (
        "import torch, spotweld\n"
        "print(spotweld.sample(torch.full((9,), torch.nan, device='cuda')).item())"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "spotweld: sample: logits must be free of NaN, got one in row 0" in result.stderr


SAMPLERS = {
    "sample": spotweld.sample,
    "top_k_sampling": lambda logits: spotweld.top_k_sampling(logits, 5),
    "top_p_sampling": lambda logits: spotweld.top_p_sampling(logits, 0.5),
    "sampling_from_logits": flashinfer.sampling_from_logits,
}


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("width", [9, 50257])
def test_a_row_with_no_token_to_draw(name, width, device):
    logits = torch.randn(4, width, device=device)
    logits[2, -1] = math.nan
    with raises_fault(f"^{name}: logits must be free of NaN, got one in row 2"):
        SAMPLERS[name](logits)
    logits[2] = -math.inf
    with raises_fault(f"^{name}: logits must be above -inf for some token, got none in row 2"):
        SAMPLERS[name](logits)
    assert spotweld.sample_with_info(logits).valid.tolist() == [True, True, False, True]
    spotweld.check()


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_the_sampler_of_generate_has_no_token_to_draw(value, default_device):
    scores = torch.full((1, 9), value, device=default_device)
    with raises_fault("^sample: logits must be .* in row 0"):
        spotweld.integrations.Sampler()(scores.new_zeros(1, 3, dtype=torch.int64), scores)


@pytest.mark.parametrize(("value", "rule"), [(0, "above 0"), (math.nan, "free of NaN")])
def test_probabilities_with_no_token_to_draw(value, rule, device):
    probs = torch.tensor([[1.0, 0], [0, value]], device=device)
    with raises_fault(f"^sampling_from_probs: probs must be {rule}.* in row 1"):
        flashinfer.sampling_from_probs(probs)


@pytest.mark.parametrize("name", ["temperature", "top_p", "min_p"])
@pytest.mark.parametrize("value", [-0.5, math.nan])
def test_an_option_out_of_range_in_a_tensor(name, value, device):
    option = torch.tensor([0.5, value], device=device)
    with raises_fault(f"^sample: {name} must be .* in row 1"):
        spotweld.sample(torch.zeros(2, 9, device=device), **{name: option})


def test_a_graph_refuses_a_draw_that_every_replay_would_repeat(gpu):
    logits, offset = torch.randn(64, 1000, device=gpu), torch.tensor(0, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for seed in (1, offset):
            with pytest.raises(ValueError, match=r"^sample: offset must be a tensor in a CUDA"):
                spotweld.sample(logits, seed=seed, offset=0)
        greedy = spotweld.sample(logits, temperature=0, seed=1, offset=0)
        ids = spotweld.sample(logits, seed=1, offset=offset)
    offset += 5
    graph.replay()
    assert_same_bits((greedy, ids), (logits.argmax(-1), spotweld.sample(logits, seed=1, offset=5)))
