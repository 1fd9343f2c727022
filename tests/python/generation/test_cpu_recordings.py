"""On the CPU, a step's operators are recorded once and then replayed without the model's Python."""

import copy
import gc
import threading
import weakref

import pytest
import torch

import spotweld
from generation import WITH_DETAILS, assert_same, fast
from models import LLMS, QUANTS, make_llm, make_padded, make_tokens, with_softcap
from spotweld._generation import recordings, workspace
from spotweld._generation.recordings import Recording

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("_our_attention")]


@pytest.fixture
def replays(monkeypatch):
    """What each call of `Recording.replay` returned."""
    results, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda r: results.append(replay(r)) or results[-1])
    return results


def pair(name="Llama"):
    stock = make_llm(name)
    ours = spotweld.accelerate(copy.deepcopy(stock))
    return with_softcap(stock), ours


@pytest.mark.parametrize("name", LLMS)
def test_a_family_is_replayed_and_gives_the_stock_logits(name, replays):
    assert_same(*pair(name), **make_padded("left", "cpu"), **WITH_DETAILS)
    assert replays == [True] * 7


@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_samples_the_tokens_of_the_python_that_it_skips(quant, mode, replays, monkeypatch):
    model, tokens = make_llm("Qwen3", dtype=torch.bfloat16), make_tokens(9)

    def sampled(ours):
        torch.manual_seed(1)
        with mode():
            return fast(ours, tokens, do_sample=True, top_p=0.9)

    spotweld.accelerate(model, quant=QUANTS[quant])
    first, second = sampled(model), sampled(model)
    assert replays == [True] * (7 + 9)
    monkeypatch.setattr(recordings, "_MAX_BYTES", 0)
    expected = sampled(copy.deepcopy(model))
    assert replays[7 + 9 :] == [False] * 7
    assert torch.equal(first, expected)
    assert torch.equal(second, expected)


CHANGES = {
    "in place": lambda model: model.model.norm.weight.data.uniform_(),
    "replaced": lambda model: model.load_state_dict(make_llm("Llama").state_dict(), assign=True),
    "setting": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_never_meets_an_old_recording(change):
    models, tokens = pair(), make_tokens()
    assert_same(*models, tokens, **WITH_DETAILS)
    for model in models:
        torch.manual_seed(1)
        CHANGES[change](model)
    assert_same(*models, tokens, **WITH_DETAILS)


def test_a_recording_keeps_no_weight_alive():
    model = pair()[1]
    fast(model, make_tokens())
    weights = [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]
    model.bfloat16()
    gc.collect()
    assert not any(weight() is not None for weight in weights)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_reads_its_inputs_again(mode):
    x = torch.randn(3, 4)

    def step():
        total = torch.zeros(12).add_(x.t().reshape(12))
        return spotweld.gelu(total.unsqueeze_(0))

    with mode():
        recording = Recording(step)
    x.normal_()
    assert recording.replay()
    assert torch.equal(recording.result, step())


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * float(x[0]),
        lambda x: x * x.tolist()[0],
        lambda x: x if x[0] > 0 else -x,
        lambda x: x[x > 0],
        lambda x: torch.tensor([1.0]).add_(x[0]),
    ],
    ids=["float", "tolist", "branch", "mask", "constant"],
)
def test_a_step_that_involves_python_is_not_replayed(step):
    x = torch.randn(4)
    recording = Recording(lambda: step(x))
    assert torch.equal(recording.result, step(x))
    assert not recording.replay()


def test_freed_memory_is_not_read():
    inputs = [torch.randn(4)]
    recording = Recording(lambda: inputs[0] * 2)
    inputs.clear()
    assert not recording.replay()


def test_recordings_count_towards_the_memory_that_a_model_keeps(monkeypatch):
    model, tokens = pair()[1], make_tokens()
    fast(model, tokens)
    (idle,) = workspace._idle[model].values()
    tensors = [*idle._tensors.values(), *(x for layer in idle.layers.values() for x in layer)]
    monkeypatch.setattr(workspace, "_MAX_CPU_BYTES", sum(x.nbytes for x in tensors))
    fast(model, tokens)
    assert model not in workspace._idle


def test_threads_that_record_at_once_leave_torch_compile_working():
    has_started, may_end = threading.Event(), threading.Event()

    def later_step():
        has_started.set()
        may_end.wait()
        return torch.ones(1)

    def earlier_step():
        thread.start()
        has_started.wait()
        return torch.ones(1)

    thread = threading.Thread(target=Recording, args=[later_step])
    Recording(earlier_step)
    may_end.set()
    thread.join()
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    assert compiled(torch.zeros(1)) == 1
