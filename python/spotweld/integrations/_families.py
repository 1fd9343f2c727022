"""Lets a user add a family of language models."""

import inspect
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NoReturn

from torch import nn

from spotweld import _models
from spotweld._blocks.specs import DecoderSpec
from spotweld._patching.helpers import with_helpers
from spotweld._patching.known import accepting, unknown_code
from spotweld._patching.replacing import stock_class

_KNOWN_PARAMETERS = {
    "attention_mask",
    "cache",
    "output_attentions",
    "past_key_values",
    "position_embeddings",
    "position_ids",
    "use_cache",
}
"""What a fused block and its attention act on, or hand to the attention function."""


def register_family(spec: DecoderSpec, example: nn.Module) -> None:
    """Makes `accelerate` fuse a family of language models that Spotweld does not ship.

    Spotweld has not read the family's code, so it tests the declaration. It builds a model from the
    class and the config of `example`, on the CPU with random float32 weights and a short sliding
    window. It compares that model's output before and after fusing, at the first and the last
    positions of its context. From then on it accepts that code, and leaves alone any function that
    is patched later.

    A registration lasts as long as the process. A second one for the same block replaces the first,
    and a model that is already fused follows it once you call `accelerate` again.

    Args:
        spec: Names the family's classes, and says how they differ from Llama's.
        example: A transformers model of the family. It is not changed, and may be on the meta
            device. Keep it small, as its copy takes 4 bytes for each parameter. Only what its
            config turns on is tested, so give it every option and every kind of layer that your
            real models have.

    Raises:
        ValueError: The declaration does not describe the example, a `forward` has a parameter that
            Spotweld would ignore, or Spotweld ships the family. Nothing is then registered.
    """
    if not isinstance(spec, DecoderSpec):
        _refuse("spec", "be a DecoderSpec", type(spec).__name__)
    if not isinstance(example, nn.Module) or not hasattr(example, "base_model"):
        _refuse("example", "be a transformers model", type(example).__name__)
    for shipped in _models.SHIPPED:
        if (shipped.modeling, shipped.block) == (spec.modeling, spec.block):
            _refuse("spec.block", "be new to Spotweld", f"{shipped.name}'s {spec.block}")
    from spotweld.integrations._trial import require_same_output  # It imports transformers.

    code = {
        base: [(owner, name, getattr(owner, name)) for owner, name in with_helpers(base)]
        for kind in _declared_classes(spec, example)
        for base in kind.__mro__[: kind.__mro__.index(nn.Module)]
        if "forward" in vars(base) and unknown_code(base) is not None
    }
    _require_known_parameters(spec)
    with accepting(code), _models.registering(spec):
        require_same_output(spec, example)


def _declared_classes(spec: DecoderSpec, example: nn.Module) -> Iterator[type]:
    try:
        modeling = import_module(spec.modeling)
    except ModuleNotFoundError:
        _refuse("spec.modeling", "name a Python module", repr(spec.modeling))
    for name in ("ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"):
        if not hasattr(modeling, name):
            _refuse("spec.modeling", f"have {name}", f"{spec.modeling!r}, which does not")
    names: dict[str, Any] = {
        "block": spec.block,
        "norm": spec.norm,
        "attention": spec.attention.class_name,
        "mlp": spec.mlp.class_name,
        "rotary": spec.rotary and spec.rotary.class_name,
    }
    used = set(map(stock_class, example.modules()))
    for field, name in names.items():
        if isinstance(name, str):
            if getattr(modeling, name, None) not in used:
                wanted = f"name a class of {spec.modeling} that the example uses"
                _refuse(f"spec.{field}", wanted, repr(name))
            yield getattr(modeling, name)


def _require_known_parameters(spec: DecoderSpec) -> None:
    """Fused code would ignore any other, and the trial cannot know what to pass for it."""
    known = _KNOWN_PARAMETERS.union(spec.attention.unused)
    for field, name in (("block", spec.block), ("attention", spec.attention.class_name)):
        forward = getattr(import_module(spec.modeling), name).forward
        _self, _input, *others = inspect.signature(forward).parameters.values()
        for other in others:
            if other.name not in known and other.kind is not other.VAR_KEYWORD:
                wanted = "take only Llama's parameters and those in AttentionSpec.unused"
                _refuse(f"spec.{field}", wanted, f"{name}, which takes {other.name}")


def _refuse(argument: str, wanted: str, got: str) -> NoReturn:
    raise ValueError(f"register_family: {argument} must {wanted}, got {got}")
