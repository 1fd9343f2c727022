"""Finds the logits processors whose work `sample` can do."""

from typing import Any

from transformers import generation

_FILTERS = {
    generation.TemperatureLogitsWarper: "temperature",
    generation.TopKLogitsWarper: "top_k",
    generation.TopPLogitsWarper: "top_p",
    generation.MinPLogitsWarper: "min_p",
}
"""In the order in which `sample` applies them. Each has its value under the option's name."""


def take_filters(processors: list[Any]) -> dict[str, float]:
    """Removes the temperature and filters that end the list, and returns them as options."""
    options = {}
    for kind, name in reversed(_FILTERS.items()):
        if processors and type(last := processors[-1]) is kind:
            removes = getattr(last, "filter_value", -float("inf")) == -float("inf")
            if removes and getattr(last, "min_tokens_to_keep", 1) == 1:
                options[name] = getattr(processors.pop(), name)
    return options
