"""Connects `accelerate` and `report` to the decoding loop, which needs transformers."""

import sys

from torch import nn

from spotweld.integrations._entries import Entry


def install_loop() -> None:
    if "transformers.generation.utils" in sys.modules:
        from spotweld._generation.entry import install

        install()


def describe_loop(root: nn.Module) -> Entry | None:
    """The entry for `generate`, if `root` is or holds a language model with fused blocks."""
    if "transformers.generation.utils" not in sys.modules:
        return None
    from transformers import GenerationMixin

    from spotweld._generation.entry import last_call, obstacles
    from spotweld._generation.parts import find_parts

    found = (find_parts(m) for m in root.modules() if isinstance(m, GenerationMixin))
    if (parts := next(filter(None, found), None)) is None:
        return None
    if (obstacle := next(obstacles(parts), None)) is not None:
        return Entry("left alone", f"transformers' loop, as {obstacle}")
    if parts.model in last_call:
        return Entry("partly fused", last_call[parts.model])
    graph = ", in a CUDA graph" if parts.device.type == "cuda" else ""
    return Entry("fused", f"Spotweld's loop{graph}")
