"""Puts Spotweld's operators into other libraries' models."""

import logging
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from spotweld._core.scheme import Scheme
from spotweld.integrations import _fp8
from spotweld.integrations._entries import Entry, Report
from spotweld.integrations._families import SUPPORTED, denoisers_of, roots_of
from spotweld.integrations._plan import Plan, matches
from spotweld.integrations._report import UNSUPPORTED, report
from spotweld.integrations._sampler import Sampler

__all__ = ["Entry", "Report", "Sampler", "accelerate", "report"]

_Model = TypeVar("_Model")
_NAMED = 6
"""The most modules that a line of the log names."""


def accelerate(
    model: _Model, *, quant: Scheme | None = None, skip: str | Iterable[str] = ()
) -> _Model:
    """Makes a model use the fused operators, in place, and returns it, for inference only.

    Parameters keep their names and hooks keep running. A module whose code is not the code that we
    know keeps it. The "spotweld" log says what was replaced, and warns of what costs speed; it goes
    to stderr if logging is not set up. `report` has the details. A second call leaves what the
    first did.

    Args:
        model: diffusers' Wan, or transformers' Llama, Mistral, Qwen2, Qwen3 or GPT-2. It may be a
            pipeline or module that holds such models, or one of their blocks.
        quant: `FP8_GROUP` quantizes the blocks' linear layers in blocks of 128 x 128, and `FP8_ROW`
            by channel. Their plain weights are freed. An FP8 checkpoint's layers are taken as they
            are, with or without it.
        skip: Modules whose linears keep their dtype. Each is a run of parts of a dotted name, with
            wildcards: "down_proj", "layers.0" or "blocks.*.attn2".

    Raises:
        ValueError: The model or a pipeline's denoiser is not known, a layer is already quantized
            in another way, or the model cannot be accelerated as it stands. It is left untouched.
    """
    scheme, patterns = _fp8.weight_scheme(quant), _patterns(skip)
    plan = Plan(scheme, patterns)
    _require_supported(
        model, {name: plan.add(name, root) for name, root in roots_of(model).items()}
    )
    for pattern in patterns:
        if not any(matches(name, pattern) for name in plan.names):
            raise ValueError(f"accelerate: skip must name modules of the model, got {pattern!r}")
    plan.run()
    _log(plan.summary(), report(model))
    return model


def _require_supported(model: object, has_blocks: dict[str, bool]) -> None:
    """A pipeline's text encoder may be a model that we know, but its time is in the denoiser."""
    denoisers, got = denoisers_of(model), type(model).__name__
    if denoisers is None and not any(has_blocks.values()):
        raise ValueError(f"accelerate: model must be or hold {SUPPORTED}, got {got}")
    unknown = [
        type(roots_of(model)[name]).__name__ for name in denoisers or () if not has_blocks[name]
    ]
    if unknown or denoisers == []:
        raise ValueError(
            f"accelerate: model's denoiser must be diffusers' WanTransformer3DModel, got "
            f"{unknown[0] if unknown else 'none'} in a {got}. To accelerate another of its "
            "components, pass that alone."
        )


def _log(summary: str, state: Report) -> None:
    if unsupported := [name for name, entry in state.items() if entry is UNSUPPORTED]:
        more = f" and {len(unsupported) - _NAMED} more" if len(unsupported) > _NAMED else ""
        summary += f"; left alone: {', '.join(unsupported[:_NAMED])}{more}"
    lines = [(logging.INFO, summary)]
    lines += [(logging.WARNING, f"accelerate: {warning}") for warning in state.warnings()]
    logger = logging.getLogger("spotweld")
    for level, line in lines:
        if logger.hasHandlers() or logger.level != logging.NOTSET:
            logger.log(level, line)
        else:
            print(f"spotweld.{line}", file=sys.stderr)


def _patterns(skip: Any) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ValueError(f"accelerate: skip must hold names, got {type(pattern).__name__}")
    return patterns
