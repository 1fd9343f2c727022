"""What a model keeps between calls of `generate`: pages, graphs, and the tensors that graphs use.

It is kept outside the model, so copies and pickles never see it. One call at a time has it.
"""

import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from spotweld._generation import graphs
from spotweld._generation.graphs import Step
from spotweld._generation.parts import Parts
from spotweld._generation.recordings import Recording
from spotweld._generation.transfers import finish

_MAX_TENSORS = 128
_MAX_MEMORY_SHARE = 1 / 16
"""A larger cache is freed after the call. Its long prefill hides the next call's capture."""
_MAX_CPU_BYTES = 256 << 20


class Workspace:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = _current_stream(device)
        self.page_count = 0
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        """Each layer's pages of keys and of values."""
        self.capture_error: str | None = None
        self._recorder = graphs.recorder_for(device)
        self._tensors: dict[Hashable, Tensor] = {}
        self._graphs: dict[Hashable, Step] = {}
        self._recordings: dict[Hashable, Recording] = {}
        self._has_run: set[Hashable] = set()
        self._snapshot: object = None

    @property
    def has_graphs(self) -> bool:
        return self._recorder is not None

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # A later call may be outside inference mode.
            return torch.empty(shape, dtype=dtype, device=self.device)

    def tensor(
        self, name: Hashable, shape: Sequence[int], dtype: torch.dtype = torch.int64
    ) -> Tensor:
        """A tensor that a graph may use, because the same arguments always give the same one."""
        key = name, tuple(shape), dtype
        if key not in self._tensors:
            self._tensors[key] = self.empty(shape, dtype)
        return self._tensors[key]

    def drop_graphs(self) -> None:
        self._graphs.clear()
        self._recordings.clear()
        self._has_run.clear()

    def expect(self, snapshot: object) -> None:
        """Drops the graphs if they were captured from a model with another snapshot."""
        if snapshot != self._snapshot:
            self.drop_graphs()
            self._snapshot = snapshot

    def run(self, key: Hashable, step: Step, *, may_capture: bool) -> Tensor:
        """Runs `step`, or the graph of an earlier one with this key.

        The first run is never captured, as it makes tensors that last and libraries set up.
        """
        is_due = may_capture and key in self._has_run
        self._has_run.add(key)
        if not self.has_graphs:
            return self._run_on_cpu(key, step, is_due)
        if is_due and key not in self._graphs:
            self._capture(key, step)
        return self._graphs.get(key, step)()

    def _run_on_cpu(self, key: Hashable, step: Step, is_due: bool) -> Tensor:
        if (recording := self._recordings.get(key)) is not None:
            return recording.result if recording.replay() else step()
        if not is_due:
            return step()
        recording = self._recordings[key] = Recording(step)
        return recording.result

    def _capture(self, key: Hashable, step: Step) -> None:
        if self._recorder is None or self.capture_error is not None:
            return
        try:
            self._graphs[key] = self._recorder.capture(step)
        except RuntimeError as error:  # Another thread may have waited for the whole device.
            self.capture_error = str(error).partition("\n")[0]
            logging.getLogger("spotweld").warning(
                "generate: this call runs without a CUDA graph, as the capture failed: %s", error
            )

    def is_worth_keeping(self) -> bool:
        if self.capture_error is not None:
            return False
        pages = [tensor for layer in self.layers.values() for tensor in layer]
        size = sum(tensor.nbytes for tensor in (*pages, *self._tensors.values()))
        size += sum(recording.nbytes for recording in self._recordings.values())
        return len(self._tensors) <= _MAX_TENSORS and size <= _max_bytes(self.device)


_idle: WeakKeyDictionary[nn.Module, WeakKeyDictionary[UntypedStorage, Workspace]]
_idle = WeakKeyDictionary()
"""By the model and by the memory of its embeddings, so deleting or moving the model frees it."""


@contextmanager
def borrow(parts: Parts) -> Iterator[Workspace]:
    """The model's workspace, or a new one if that is in use. An error discards it."""
    memory = parts.embeddings.untyped_storage()
    workspace = _idle.pop(parts.model, WeakKeyDictionary()).get(memory)
    if workspace is None or workspace.stream != _current_stream(parts.device):
        workspace = Workspace(parts.device)
    try:
        yield workspace
        finish(parts.device)
    except BaseException as error:
        workspace.layers.clear()  # The traceback would keep the pages.
        if isinstance(error, ValueError):
            # The step that is queued after a fault repeats it, and the next call would raise that.
            with suppress(ValueError):
                finish(parts.device)
        raise
    if workspace.is_worth_keeping():
        _idle[parts.model] = WeakKeyDictionary({memory: workspace})


def _current_stream(device: torch.device) -> int | None:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None


def _max_bytes(device: torch.device) -> float:
    if device.type == "cpu":
        return _MAX_CPU_BYTES
    return _MAX_MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
