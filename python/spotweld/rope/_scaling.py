"""Parses the RoPE scaling dict of a transformers config."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from spotweld._core.dispatch import is_number

_OPERATOR = "precompute_rope_embeddings"
_CONTEXT = "original_max_position_embeddings"

_KEYS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", _CONTEXT, "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (
        ("factor", _CONTEXT),
        ("beta_slow", "beta_fast", "truncate", "attention_factor", "mscale", "mscale_all_dim"),
    ),
}
"""By rope_type, those that are required and those that are optional."""

_COMMON_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
_UNRELATED_KEYS = ("max_position_embeddings", "llama_4_scaling_beta")
"""Some configs have these here, and they do not change the tables."""


class Scaling(NamedTuple):
    """The native operator's scaling arguments, in the order of src/bindings/ffi/ffi_rope.cpp."""

    kind: int = 0
    factor: float = 1.0
    context: float = 0.0
    low: float = 0.0
    high: float = 0.0
    truncate: bool = False
    attention_factor: float = -1.0


def read_scaling(scaling: Mapping[str, Any] | None) -> Scaling:
    if scaling is None:
        return Scaling()
    if not isinstance(scaling, Mapping):
        raise ValueError(f"{_OPERATOR}: scaling must be a dict, got {type(scaling).__name__}")
    given = {
        key: value
        for key, value in scaling.items()
        if value is not None and key not in _UNRELATED_KEYS
    }
    kind = given.get("rope_type", given.get("type"))
    _check_keys(given, kind)
    if kind == "llama3":
        turns = given["low_freq_factor"], given["high_freq_factor"]
        return Scaling(1, given["factor"], given[_CONTEXT], *turns)
    if kind == "yarn":
        turns = given.get("beta_slow", 1.0), given.get("beta_fast", 32.0)
        truncate = bool(given.get("truncate", True))
        return Scaling(2, given["factor"], given[_CONTEXT], *turns, truncate, _amplitude(given))
    return Scaling(0, given.get("factor", 1.0))


def read_base(scaling: Mapping[str, Any] | None, base: float | None) -> float:
    theta: float | None = None if scaling is None else scaling.get("rope_theta")
    if base is None:
        return 10000.0 if theta is None else theta
    if theta is not None and theta != base:
        raise ValueError(f"{_OPERATOR}: base must be the scaling's rope_theta, {theta}, got {base}")
    return base


def rotary_width(scaling: Mapping[str, Any] | None, head_dim: int) -> int:
    """Returns the number of a head's columns that are rotated."""
    share = None if scaling is None else scaling.get("partial_rotary_factor")
    if share is None:
        return head_dim
    if not is_number(share) or not 0 <= share <= 1:
        raise ValueError(
            f"{_OPERATOR}: scaling partial_rotary_factor must be from 0 to 1, got {share!r}"
        )
    return int(head_dim * share)


def _check_keys(given: dict[str, Any], kind: object) -> None:
    """Refuses unknown keys, because ignoring one would silently give wrong tables."""
    if not isinstance(kind, str) or kind not in _KEYS:
        raise ValueError(f"{_OPERATOR}: scaling rope_type must be one of {[*_KEYS]}, got {kind!r}")
    required, optional = _KEYS[kind]
    known = [*required, *optional, *_COMMON_KEYS]
    for key in [*required, *given]:
        if key not in known:
            raise ValueError(f"{_OPERATOR}: scaling keys must be among {known}, got {key!r}")
        if key not in _COMMON_KEYS and not is_number(given.get(key)):
            raise ValueError(f"{_OPERATOR}: scaling {key} must be a number, got {given.get(key)!r}")


def _amplitude(given: dict[str, Any]) -> float:
    """Returns YaRN's attention factor, or -1 for its default.

    DeepSeek's configs give it as a ratio, through `mscale` and `mscale_all_dim`.
    """
    if "attention_factor" in given:
        if given["attention_factor"] < 0:
            raise ValueError(
                f"{_OPERATOR}: scaling attention_factor must be at least 0, "
                f"got {given['attention_factor']}"
            )
        return float(given["attention_factor"])
    if not (given.get("mscale") and given.get("mscale_all_dim")):
        return -1.0
    growth = math.log(max(given["factor"], 1)) / 10
    return float((1 + given["mscale"] * growth) / (1 + given["mscale_all_dim"] * growth))
