"""Opens pickles of accelerated models.

A pickle names `spotweld.integrations.new_fused` and the stock class, so our own classes are free to
move. Pickles of the first release named our classes instead, in modules that no longer exist.
"""

import sys
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any, NoReturn

from torch import nn

from spotweld._blocks.linears import Linear
from spotweld._blocks.norms import TORCH_NORMS
from spotweld._blocks.specs import DiTSpec
from spotweld._models import SPECS, families, family_of
from spotweld.integrations._generate import install_loop
from spotweld.nn._libraries import require_fusable

_PACKAGE = "spotweld.integrations"
_TORCH_LAYERS = {nn.Linear: Linear, **TORCH_NORMS}


def new_fused(stock: type) -> Any:
    """An empty instance of the class that replaces `stock`, or of `stock` if none does.

    Stored pickles call this function, so its name and its parameter must never change.
    """
    install_loop()
    library = stock.__module__.partition(".")[0]
    # A class such as Conv1D is defined outside its family's module, which may not be imported yet.
    borrowers = (spec for spec in SPECS if isinstance(spec, DiTSpec) or spec.conv1d)
    others = (family_of(spec) for spec in borrowers if spec.library == library)
    found = (f.replacements[stock] for f in chain(families(), others) if stock in f.replacements)
    kind: Any = _TORCH_LAYERS.get(stock) or next(found, stock)
    return kind.__new__(kind)


def _refuse_to_save(*arguments: Any, **keywords: Any) -> NoReturn:
    """The first release stored this in a quantized model, as its `save_pretrained`."""
    raise ValueError(
        "save_pretrained: the model must not be quantized by spotweld.accelerate, as "
        "from_pretrained would take its FP8 codes for weights. Save it before quantizing, or save "
        "its state_dict() and load that into a model accelerated in the same way."
    )


def _refuse_to_fuse(attention: nn.Module) -> None:
    """The first release stored this in a quantized Wan attention, as its `fuse_projections`."""
    require_fusable(attention)


_LLAMAS = ("Llama", "Mistral", "Qwen2", "Qwen3")
_LLAMA_PARTS = ("DecoderLayer", "Attention", "MLP", "RMSNorm")
_WAN_CLASSES = ("WanTransformerBlock", "WanTimeTextImageEmbedding", "FeedForward")
_OLD_CLASSES = {
    "_llama": {family + part: family for family in _LLAMAS for part in _LLAMA_PARTS},
    "_gpt2": dict.fromkeys(("GPT2Block", "GPT2Attention", "GPT2MLP", "Conv1D"), "GPT-2"),
    "_wan": dict.fromkeys(_WAN_CLASSES, "Wan"),
    "_wan_attention": {"WanAttnProcessor": "Wan"},
}
"""For each module of the first release, the family of each class. The names are still the same."""
_OLD_MEMBERS = {
    ("_linears", "Linear"): Linear,
    ("_fp8", "_refuse_to_save"): _refuse_to_save,
    ("_wan", "_refuse_to_fuse"): _refuse_to_fuse,
}


def _find_old_name(module: str, name: str) -> object:
    if (module, name) in _OLD_MEMBERS:
        return _OLD_MEMBERS[module, name]
    for spec in SPECS:
        if spec.name == _OLD_CLASSES.get(module, {}).get(name):
            install_loop()
            return next(k for k in family_of(spec).replacements.values() if k.__name__ == name)
    raise AttributeError(f"module '{_PACKAGE}.{module}' has no attribute {name!r}")


new_fused.__module__ = _PACKAGE
# An old model keeps these two functions, and stores their old names if it is pickled again.
_refuse_to_save.__module__, _refuse_to_fuse.__module__ = f"{_PACKAGE}._fp8", f"{_PACKAGE}._wan"

# Pickle imports the package first, and then finds these stand-ins already imported.
for _name in {*_OLD_CLASSES, *(module for module, _ in _OLD_MEMBERS)}:
    _module = sys.modules[f"{_PACKAGE}.{_name}"] = ModuleType(f"{_PACKAGE}.{_name}")
    vars(_module)["__getattr__"] = partial(_find_old_name, _name)
