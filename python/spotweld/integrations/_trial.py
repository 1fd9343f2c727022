"""Tests a user's declaration of a family, by running a random model before and after fusing."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from spotweld._blocks.decoder.paged import PagedLayers, Rotation
from spotweld._blocks.specs import DecoderSpec
from spotweld.fmha import attention
from spotweld.integrations._plan import Plan

_TOKENS, _WINDOW = 12, 4
_TOLERANCE = 3e-5
"""A correct declaration differs by about 1e-6, from float32's rounding."""


class _MaskBlindCache(DynamicCache, PagedLayers):  # type: ignore[misc]
    """Attends as a paged cache does: by what the spec declares, and not by the model's mask."""

    calls = 0

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None, **scores: Any
    ) -> Tensor:
        self.calls += 1
        if rotation is not None:
            q, k = rotation.apply(q, k)
        if scores["window"] is not None:
            scores["window"] = (scores["window"] - 1, 0)
        attended: Tensor = attention(q, k, v, causal=True, **scores)
        return attended


def require_same_output(spec: DecoderSpec, example: Any) -> None:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = _random_model(example)
        inputs = _random_inputs(model.config.get_text_config())
        expected = model(**inputs, use_cache=False)[0]
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        inputs["cache" if is_renamed else "past_key_values"] = cache = _MaskBlindCache()
        prefix = f"register_family: spec must describe {spec.block}, got"
        try:
            plan = Plan(None, None, ())
            plan.add("", model)
            plan.run()
            actual = model(**inputs)[0]
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"{prefix} one with which it raises {error!r}") from error
    if cache.calls < sum(type(part).__name__ == spec.block for part in model.modules()):
        raise ValueError(f"{prefix} one with which the cache does not reach a fused attention")
    difference = float((actual - expected).norm() / expected.norm())
    if not difference <= _TOLERANCE:
        raise ValueError(f"{prefix} one that changes the example's output by {difference:.1e}")


def _random_inputs(config: Any) -> dict[str, Any]:
    """The second row ends the context, because some families treat far positions differently."""
    last_start = max(getattr(config, "max_position_embeddings", 0) - _TOKENS, 0)
    return {
        "input_ids": torch.randint(config.vocab_size, (2, _TOKENS)),
        "position_ids": torch.tensor([[0], [last_start]]) + torch.arange(_TOKENS),
    }


def _random_model(example: Any) -> Any:
    """A model in which every weight, and any window or soft cap, shows in the output."""
    config = copy.deepcopy(example.config)
    if getattr(config.get_text_config(), "sliding_window", None):
        config.get_text_config().sliding_window = _WINDOW
    config._attn_implementation = "eager"
    model = type(example)(config).float().eval()
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            parameter.uniform_(0.5, 1.5)
    return model
