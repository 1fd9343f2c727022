"""Runs the loop on the CPU, on the CPU with a stand-in for graphs, and on a GPU."""

import copy
from dataclasses import dataclass, field

import pytest
import torch

import spotweld
from cpu_graphs import CpuRecorder
from models import make_llm, make_tokens, with_softcap
from spotweld._generation import graphs, workspace


@dataclass
class Loop:
    device: torch.device
    recorders: list = field(default_factory=list)
    """The recorder of each graph that was captured."""

    def pair(self, name="Llama", make=make_llm, **options):
        """A stock model in float32, and an accelerated copy."""
        stock = make(name, self.device, **options)
        ours = spotweld.accelerate(copy.deepcopy(stock))
        return with_softcap(stock), ours

    def tokens(self, batch=2, length=7):
        return make_tokens(batch, length, self.device)


def _poisoned(tensor):
    return tensor.fill_(torch.nan if tensor.is_floating_point() else -(2**30))


def _loop(kind, monkeypatch):
    loop = Loop(torch.device("cuda:0" if kind == "cuda" else "cpu"))
    recorder = graphs.Recorder if kind == "cuda" else CpuRecorder
    capture = recorder.capture

    def counted(self, step):
        replay = capture(self, step)
        loop.recorders.append(self)
        return replay

    monkeypatch.setattr(recorder, "capture", counted)
    empty = workspace.Workspace.empty
    monkeypatch.setattr(workspace.Workspace, "empty", lambda *given: _poisoned(empty(*given)))
    if kind == "cpu graphs":
        monkeypatch.setattr(graphs, "recorder_for", lambda _: CpuRecorder())
        monkeypatch.setattr(workspace, "_max_bytes", lambda _: 2**30)
    return loop


_WITH_GRAPHS = ["cpu graphs", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(params=["cpu", *_WITH_GRAPHS])
def loop(request, monkeypatch, _our_attention):
    return _loop(request.param, monkeypatch)


@pytest.fixture(params=_WITH_GRAPHS)
def graph_loop(request, monkeypatch, _our_attention):
    return _loop(request.param, monkeypatch)
