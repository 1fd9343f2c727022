"""The PyTorch peers that most families share, and the note for a peer that fails."""

import torch

from spotweld.bench.harness.case import Function


def pytorch_peers(
    eager: Function,
    peers: tuple[str, ...],
    device: torch.device,
    to_compile: Function | None = None,
) -> dict[str, Function]:
    """Returns those of `eager` and its compiled form that `peers` asks for.

    The compiler gets its best case: one graph, specialized to the shapes of the first call.
    `to_compile` replaces `eager` where another way of writing it compiles to faster code.
    """
    functions = {"eager": eager} if "eager" in peers else {}
    if "torch.compile" in peers and device.type == "cuda":
        torch.compiler.reset()
        function = to_compile or eager
        functions["torch.compile"] = torch.compile(function, dynamic=False, fullgraph=True)
    return functions


def left_out(peer: str, error: Exception) -> str:
    """Returns the note for a peer that is wrong or cannot run."""
    return f"{peer} left out: {(str(error) or repr(error)).splitlines()[0]}"
