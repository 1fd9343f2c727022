"""The architectures that `accelerate` knows, and how to find them in a model or a pipeline."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from torch import nn

from spotweld.integrations._linears import Linear

SUPPORTED = (
    "transformers' Llama, Mistral, Qwen2, Qwen3 or GPT-2, or diffusers' WanTransformer3DModel"
)

_INTEGRATIONS = {
    "diffusers.models.transformers.transformer_wan": "_wan",
    "transformers.models.gpt2.modeling_gpt2": "_gpt2",
    **{
        f"transformers.models.{name}.modeling_{name}": "_llama"
        for name in ("llama", "mistral", "qwen2", "qwen3")
    },
}


@dataclass(frozen=True, eq=False)
class Family:
    """What `accelerate` replaces in one architecture. Each mapping is from stock class to ours."""

    name: str
    blocks: Mapping[type, type]
    parts: Mapping[type, type]
    """For the modules inside a block, and the ends."""
    linears: tuple[str, ...]
    """Their paths from the block. Those that it lacks are passed over."""
    absorbed: tuple[type, ...] = ()
    """The classes that stay, because the fusions around them do their work."""
    ends: tuple[str, ...] = ()
    """The names of what else is replaced, in the modules above the blocks."""
    finish: Callable[[Any], None] = field(default=lambda block: None)
    """The last step for each block."""

    @property
    def replacements(self) -> Mapping[type, type]:
        return {nn.Linear: Linear, **self.blocks, **self.parts}

    def linears_of(self, block: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        """By path. Under a LoRA adapter, the layer that it wraps."""
        modules = dict(block.named_modules(remove_duplicate=False))
        for path in self.linears:
            inner = path
            while f"{inner}.base_layer" in modules:
                inner += ".base_layer"
            if inner in modules:
                yield path, modules[inner]


def families() -> list[Family]:
    """The libraries are optional, and a model from one has already imported its module."""
    names = dict.fromkeys(ours for stock, ours in _INTEGRATIONS.items() if stock in sys.modules)
    modules = [import_module(f"spotweld.integrations.{name}") for name in names]
    return [family for module in modules for family in module.FAMILIES]


def roots_of(model: object) -> dict[str, nn.Module]:
    """By name: the module itself, or those of a diffusers or transformers pipeline."""
    if isinstance(model, nn.Module):
        return {"": model}
    parts = getattr(model, "components", None) or {"model": getattr(model, "model", None)}
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}


def denoisers_of(model: object) -> list[str] | None:
    """Their names in a diffusers pipeline, or None if the model is not one."""
    if isinstance(model, nn.Module):
        return None
    names = [name for name in roots_of(model) if "transformer" in name or "unet" in name]
    return names if names or "scheduler" in getattr(model, "components", ()) else None
