"""Plans every change that `accelerate` makes, so that any error comes before the first change."""

from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial

from torch import nn

from spotweld._backends.operands import PRECISION
from spotweld._blocks.family import Family, find_linears
from spotweld._blocks.linears import PlainLinear
from spotweld._core.scheme import PRESETS, Scheme
from spotweld._models import families
from spotweld._patching.known import defining_module, unknown_code
from spotweld._patching.modules import keeps_stock_forward, swap_class
from spotweld._patching.replacing import stock_class
from spotweld.integrations import _conversion
from spotweld.nn import QuantizedLinear
from spotweld.nn._norms import RowNorm

SKIPPED_BY = "_spotweld_skipped_by"
"""The attribute in which a skipped linear layer records its `skip` pattern, for `report`."""


class Plan:
    def __init__(self, scheme: Scheme | None, precision: str | None, skip: Sequence[str]) -> None:
        self._scheme = scheme
        self._precision = precision
        self._skip = skip
        self._steps: list[Callable[[], None]] = []
        self._seen: set[nn.Module] = set()
        self._counts: Counter[str] = Counter()
        self._blocks: Counter[str] = Counter()
        self.names: list[str] = []
        """The names of all the modules in the roots that were added."""

    def add(self, prefix: str, root: nn.Module) -> bool:
        """Plans the changes to one model. Returns whether it has any block that we know."""
        modules, has_blocks = dict(root.named_modules(prefix=prefix)), False
        self.names += modules
        for family in families():
            for name, block in modules.items():
                is_block = stock_class(block) in family.blocks
                has_blocks |= is_block
                if is_block and block not in self._seen:
                    ancestors = [m for key, m in modules.items() if _is_ancestor(key, name)]
                    self._add_block(family, name, block, ancestors)
        return has_blocks

    def run(self) -> None:
        for step in self._steps:
            step()

    def summary(self) -> str:
        blocks = ", ".join(f"{name} blocks: {count}" for name, count in self._blocks.items())
        parts = "".join(f"; {what}: {count}" for what, count in self._counts.items())
        return f"accelerate: fused {blocks}{parts}"

    def _add_block(
        self, family: Family, name: str, block: nn.Module, ancestors: list[nn.Module]
    ) -> None:
        self._blocks[family.name] += _is_replaceable(block)
        for path, layer in find_linears(block, family.linears):
            self._add_linear(family, f"{name}.{path}".lstrip("."), layer, [*ancestors, block])
        for module in block.modules():
            if type(module) is not nn.Linear:  # An adapter's own linear layers are left alone.
                self._add_swap(family, module)
        for parent in ancestors:
            for key in family.outside_blocks:
                if (child := parent._modules.get(key)) is not None:
                    self._add_swap(family, child)
        if self._precision is not None:
            attention = block._modules[family.self_attention]
            self._steps.append(partial(setattr, attention, PRECISION, self._precision))
        self._steps.append(partial(family.finish, block))

    def _add_linear(
        self, family: Family, name: str, layer: nn.Module, ancestors: list[nn.Module]
    ) -> None:
        if layer in self._seen:
            return
        skipped_by = next((pattern for pattern in self._skip if matches(name, pattern)), None)
        if isinstance(layer, QuantizedLinear):
            if self._scheme is not None and skipped_by is None:
                _require_same_scheme(name, layer, self._scheme)
            return
        self._steps.append(partial(_align, layer))
        if _conversion.is_from_checkpoint(layer):
            self._steps.append(_conversion.plan_adoption(name, layer, ancestors))
            _require_known(name, layer)
            self._counts["FP8 linears adopted"] += 1
        elif self._scheme is None or skipped_by is not None:
            self._add_swap(family, layer)
            if self._scheme is not None:
                self._steps.append(partial(setattr, layer, SKIPPED_BY, skipped_by))
        else:
            self._steps.append(_conversion.plan_quantization(name, layer, ancestors, self._scheme))
            _require_known(name, layer)
            self._counts[f"linears quantized to {PRESETS[self._scheme]}"] += 1
        self._seen.add(layer)

    def _add_swap(self, family: Family, module: nn.Module) -> None:
        if module in self._seen:
            return
        self._seen.add(module)
        replacement = family.replacements.get(stock_class(module))
        if replacement is None or replacement is type(module):
            return
        self._steps.append(partial(_align, module))
        if not _is_replaceable(module):
            return
        self._steps.append(partial(swap_class, module, replacement))
        if issubclass(replacement, RowNorm):
            self._counts["norms replaced"] += 1
        elif issubclass(replacement, PlainLinear):
            self._counts["linears replaced"] += 1


def _is_replaceable(module: nn.Module) -> bool:
    return not keeps_stock_forward(module) and unknown_code(type(module)) is None


def _require_same_scheme(name: str, layer: QuantizedLinear, scheme: Scheme) -> None:
    """Refuses to quantize a layer twice. An FP8 checkpoint's layers ignore `quant` instead."""
    if layer.scheme.block != scheme.block and "activation_scheme" not in vars(layer):
        raise ValueError(
            f"accelerate: {name} must be plain to be quantized to {PRESETS[scheme]}, got a layer "
            f"in {PRESETS.get(layer.scheme, layer.scheme)}. Load the model again, or put the "
            "layer in skip."
        )


def _require_known(name: str, layer: nn.Module) -> None:
    """Refuses a layer with unknown code, which becoming a `QuantizedLinear` would discard."""
    if defining_module(type(layer).forward) == "transformers.integrations.finegrained_fp8":
        return  # The checkpoint's format says what it computes.
    if (reason := unknown_code(type(layer))) is not None:
        raise ValueError(
            f"accelerate: {name} must be a plain linear layer to become FP8, but {reason}. "
            "Put the layer in skip."
        )


def _align(module: nn.Module) -> None:
    """Copies misaligned parameters. One that is mapped from a file may start at any byte."""
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter and parameter.data_ptr() % parameter.itemsize != 0:
            parameter.data = parameter.data.clone()


def _is_ancestor(name: str, other: str) -> bool:
    return name != other and (name == "" or other.startswith(f"{name}."))


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern matches one or more consecutive components of the dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
