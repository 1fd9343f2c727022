"""Works out all that `accelerate` will do to a model, and refuses it before changing anything."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module

from torch import nn

from spotweld._scheme import PRESETS, Scheme
from spotweld.integrations import _fp8
from spotweld.integrations._known import home_of, objection_to
from spotweld.integrations._linears import Linear, PlainLinear
from spotweld.integrations._modules import Family, keeps_stock_forward, swap_class
from spotweld.nn import QuantizedLinear
from spotweld.nn._norms import RowNorm

_INTEGRATIONS = {
    "diffusers.models.transformers.transformer_wan": "_wan",
    "transformers.models.gpt2.modeling_gpt2": "_gpt2",
    **{
        f"transformers.models.{name}.modeling_{name}": "_llama"
        for name in ("llama", "mistral", "qwen2", "qwen3")
    },
}


def _families() -> Iterator[Family]:
    """The libraries are optional, and a model from one has already imported its module."""
    for name in dict.fromkeys(
        ours for stock, ours in _INTEGRATIONS.items() if stock in sys.modules
    ):
        yield from import_module(f"spotweld.integrations.{name}").FAMILIES


def _linears(block: nn.Module, paths: Sequence[str]) -> Iterator[tuple[str, nn.Module]]:
    """Under a LoRA adapter, the layer that it wraps."""
    modules = dict(block.named_modules(remove_duplicate=False))
    for path in paths:
        inner = path
        while f"{inner}.base_layer" in modules:
            inner += ".base_layer"
        if inner in modules:
            yield path, modules[inner]


class Plan:
    def __init__(self, scheme: Scheme | None, skip: Sequence[str]) -> None:
        self._scheme = scheme
        self._skip = skip
        self._steps: list[Callable[[], None]] = []
        self._seen: set[nn.Module] = set()
        self._counts: Counter[str] = Counter()
        self.blocks: Counter[str] = Counter()
        self.names: list[str] = []
        """Of all the modules that were looked at."""

    def add(self, prefix: str, root: nn.Module) -> None:
        modules = dict(root.named_modules(prefix=prefix))
        self.names += modules
        for family in _families():
            kinds = {*family.blocks, *family.blocks.values()}
            for name, block in modules.items():
                if type(block) in kinds and block not in self._seen:
                    above = [m for key, m in modules.items() if _is_above(key, name)]
                    self._add_block(family, name, block, above)

    def run(self) -> None:
        for step in self._steps:
            step()

    def summary(self) -> str:
        blocks = ", ".join(f"{name} blocks: {count}" for name, count in self.blocks.items())
        parts = "".join(f"; {what}: {count}" for what, count in self._counts.items())
        return f"accelerate: fused {blocks}{parts}"

    def _add_block(
        self, family: Family, name: str, block: nn.Module, above: list[nn.Module]
    ) -> None:
        self.blocks[family.name] += 1
        for path, layer in _linears(block, family.linears):
            self._add_linear(family, f"{name}.{path}".lstrip("."), layer, [*above, block])
        for module in block.modules():
            if type(module) is not nn.Linear:  # An adapter's own stay as they are.
                self._add_swap(family, module)
        for parent in above:
            for end in family.ends:
                if (child := parent._modules.get(end)) is not None:
                    self._add_swap(family, child)
        self._steps.append(partial(family.finish, block))

    def _add_linear(
        self, family: Family, name: str, layer: nn.Module, above: list[nn.Module]
    ) -> None:
        if layer in self._seen or isinstance(layer, QuantizedLinear):
            return
        self._steps.append(partial(_align, layer))
        if _fp8.is_from_checkpoint(layer):
            self._steps.append(_fp8.plan_adoption(name, layer, above))
            _require_known(name, layer)
            self._counts["FP8 linears adopted"] += 1
        elif self._scheme is None or any(matches(name, pattern) for pattern in self._skip):
            self._add_swap(family, layer)
        else:
            self._steps.append(_fp8.plan_quantization(name, layer, above, self._scheme))
            _require_known(name, layer)
            self._counts[f"linears quantized to {PRESETS[self._scheme]}"] += 1
        self._seen.add(layer)

    def _add_swap(self, family: Family, module: nn.Module) -> None:
        if module in self._seen:
            return
        self._seen.add(module)
        replacement = {nn.Linear: Linear, **family.blocks, **family.parts}.get(type(module))
        if replacement is None:
            return
        self._steps.append(partial(_align, module))
        if keeps_stock_forward(module) or objection_to(type(module)) is not None:
            self._counts["modules left on code that is wrapped, patched or unknown"] += 1
            return
        self._steps.append(partial(swap_class, module, replacement))
        if issubclass(replacement, RowNorm):
            self._counts["norms replaced"] += 1
        elif issubclass(replacement, PlainLinear):
            self._counts["linears replaced"] += 1


def _require_known(name: str, layer: nn.Module) -> None:
    """A `QuantizedLinear` computes a linear layer, whatever the layer's own code did."""
    if home_of(type(layer).forward) == "transformers.integrations.finegrained_fp8":
        return  # The checkpoint's format says what it computes.
    if (objection := objection_to(type(layer))) is not None:
        raise ValueError(
            f"accelerate: {name} must be a plain linear layer to become FP8, but {objection}. "
            "Put the layer in skip."
        )


def _align(module: nn.Module) -> None:
    """A parameter that is mapped from a file, as GPT-2's are, may start at any byte."""
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter and parameter.data_ptr() % parameter.itemsize != 0:
            parameter.data = parameter.data.clone()


def _is_above(name: str, other: str) -> bool:
    return name != other and (name == "" or other.startswith(f"{name}."))


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern is some run of whole parts of the dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
