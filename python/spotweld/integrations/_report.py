"""Looks at a model as it stands, and says what each of its modules will run."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from spotweld._blocks import speed
from spotweld._blocks.family import Family
from spotweld._blocks.linears import PlainLinear
from spotweld._blocks.merged import merged
from spotweld._blocks.sublayer import Sublayer
from spotweld._core.dispatch import is_distributed
from spotweld._core.scheme import PRESETS
from spotweld._models import families
from spotweld._patching.known import unknown_code
from spotweld._patching.modules import (
    has_hub_kernels,
    is_fusable,
    keeps_stock_forward,
    takes_quantized,
)
from spotweld.integrations._entries import Entry, Report
from spotweld.integrations._generate import describe_loop
from spotweld.integrations._pipelines import roots_of
from spotweld.integrations._plan import SKIPPED_BY
from spotweld.nn import QuantizedLinear
from spotweld.nn._norms import RowNorm

UNSUPPORTED = Entry("left alone", "Spotweld has no fused form of it")

_ADAPTER = Entry("left alone", "It is an adapter, which runs its own code around base_layer")
_HOOKED = "It has a hook or a wrapper, so it is called on its own, with plain tensors"
_PLAIN = (Tensor, nn.Parameter)
_WITHOUT_WORK = (nn.ModuleList, nn.Dropout, nn.Identity)

_Entries = Iterator[tuple[str, Entry]]


def report(model: object) -> Report:
    """Says which of a model's modules are fused or quantized now, which are not, and why.

    `model` is any module, or a diffusers or transformers pipeline. It is not changed, and need not
    have been accelerated. Print the returned `Report` to see a table.
    """
    roots, known = roots_of(model), families()
    if not roots:
        raise ValueError(
            f"report: model must be a module or a pipeline, got {type(model).__name__}"
        )
    entries = dict(row for name, root in roots.items() for row in _survey(name, root, known))
    loops = filter(None, map(describe_loop, roots.values()))
    return Report(entries, next(loops, None))


def _children(name: str, module: nn.Module) -> Iterator[tuple[str, str, nn.Module]]:
    """Each child's dotted name, its name in `module`, and the child."""
    for key, child in module.named_children():
        yield f"{name}.{key}".lstrip("."), key, child


def _survey(name: str, module: nn.Module, known: list[Family]) -> _Entries:
    """The entries of a module that is not inside a block."""
    kinds = set(map(type, module.modules()))
    inside = [f for f in known if any(issubclass(kind, tuple(f.blocks)) for kind in kinds)]
    if not inside and not _holds_our_layers(module):
        yield name, _describe(module, None)
        return
    for family in inside:
        if isinstance(module, tuple(family.blocks)):
            yield from _survey_block(name, module, family)
            return
    for path, key, child in _children(name, module):
        if owners := [family for family in inside if key in family.outside_blocks]:
            yield path, _describe(child, owners[0])
        elif next(child.parameters(), None) is not None:
            yield from _survey(path, child, inside)


def _holds_our_layers(module: nn.Module) -> bool:
    """Whether the module is a user's own, with layers of `spotweld.nn` inside it."""
    return not _is_ours(module, None) and any(_is_ours(part, None) for part in module.modules())


def _survey_block(name: str, module: nn.Module, family: Family) -> _Entries:
    """The entries of a block, or of a module inside one."""
    if isinstance(inner := module._modules.get("base_layer"), nn.Module):
        yield name, _ADAPTER
        yield from _survey_block(f"{name}.base_layer", inner, family)
        return
    if not _is_absorbed(module, family):
        entry = _describe(module, family)
        if entry.state == "fused" and (unfused := list(_unfused_children("", module, family))):
            entry = Entry("partly fused", f"Its fusions leave out {', '.join(unfused)}")
        yield name, entry
    elif (entry := _foreign_code(module) or _hooked(module)) != Entry("fused"):
        yield name, Entry("left alone", entry.reason, entry.warns)
    for path, _, child in _children(name, module):
        yield from _survey_block(path, child, family)


def _is_absorbed(module: nn.Module, family: Family) -> bool:
    return type(module) in (*_WITHOUT_WORK, *family.absorbed)


def _is_ours(module: nn.Module, family: Family | None) -> bool:
    if isinstance(module, (QuantizedLinear, PlainLinear, RowNorm)):
        return True
    return family is not None and getattr(type(module), "_stock_class", None) in family.replacements


def _unfused_children(name: str, module: nn.Module, family: Family) -> Iterator[str]:
    """The names of the children that a fusion can neither bypass nor give a quantized input."""
    for path, _, child in _children(name, module):
        if type(child) is nn.ModuleList or (
            _is_absorbed(child, family) and is_fusable(child, object)
        ):
            yield from _unfused_children(path, child, family)
        elif not _is_ours(child, family) or not takes_quantized(child):
            yield path


def _describe(module: Any, family: Family | None) -> Entry:
    if not _is_ours(module, family):
        if family is None or type(module) not in family.replacements:
            return UNSUPPORTED if family is None else _foreign_class(module, family)
        return _foreign_code(module) or Entry("left alone", "accelerate has not replaced it")
    if isinstance(module, QuantizedLinear):
        return _describe_quantized(module)
    if (entry := _foreign_code(module)) is not None:
        return entry
    is_block = family is not None and isinstance(module, tuple(family.blocks))
    if not is_block and (entry := _hooked(module)).state != "fused":
        return entry
    if isinstance(module, PlainLinear):
        return _describe_linear(module)
    if isinstance(module, Sublayer) and not _is_merged(module):
        return Entry("partly fused", "Its projections are not merged, so each is a matmul")
    if not hasattr(module, "fusion_status"):
        return Entry("fused")
    state, reason = module.fusion_status()
    return Entry(state, reason, warns=state == "left alone")


def _foreign_class(module: nn.Module, family: Family) -> Entry:
    kind = type(module)
    reason = f"Spotweld has no fused form of {kind.__module__}.{kind.__name__}"
    return Entry("left alone", reason, warns=isinstance(module, tuple(family.replacements)))


def _foreign_code(module: nn.Module) -> Entry | None:
    reason = unknown_code(type(module))
    if keeps_stock_forward(module):
        reason = "Its forward was wrapped or replaced"
    elif has_hub_kernels(module):
        reason = "kernelize replaced a function that it calls"
    return None if reason is None else Entry("left alone", reason, warns=True)


def _hooked(module: nn.Module) -> Entry:
    is_free = type(module) is nn.ModuleList or takes_quantized(module)
    return Entry("fused") if is_free else Entry("partly fused", _HOOKED)


def _is_merged(module: Sublayer) -> bool:
    """Ignores projections that are hooked or are not ours, since their own entries say so."""
    layers = module.input_projections()
    if len(layers) == 1 or not all(
        is_fusable(layer, (PlainLinear, QuantizedLinear)) for layer in layers
    ):
        return True
    if any(map(_has_static_scale, layers)):
        return False
    weights = [getattr(layer.weight, "codes", layer.weight) for layer in layers]
    return all(type(weight) in _PLAIN for weight in weights) and merged(weights) is not None


def _has_static_scale(layer: nn.Module) -> bool:
    return getattr(layer, "activation_scale", None) is not None


def _describe_linear(layer: PlainLinear) -> Entry:
    weight = layer.matrix()
    if type(weight) not in _PLAIN and not is_distributed(weight):
        return Entry("left alone", f"PyTorch's matmul, as its weight is a {type(weight).__name__}")
    is_ever_ours, matmul = speed.describe_matmul(weight)
    if (pattern := vars(layer).get(SKIPPED_BY)) is not None:
        matmul = f"Not quantized, as skip has {pattern!r}. {matmul}"
    return Entry("fused" if is_ever_ours else "left alone", matmul)


def _describe_quantized(layer: QuantizedLinear) -> Entry:
    notes = [f"{PRESETS.get(layer.scheme, layer.scheme)}"]
    if _has_static_scale(layer):
        notes.append("It quantizes its own input, by the checkpoint's static activation_scale")
    if not takes_quantized(layer):
        notes.append(_HOOKED)
    if (slowdown := speed.fp8_slowdown(layer.weight)) is not None:
        notes.append(slowdown)
    return Entry("quantized", ". ".join(notes), warns=slowdown is not None)
