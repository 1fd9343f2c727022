"""A model with random weights, stock and accelerated, and the calls of its `generate`."""

import copy
import gc
import time
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

import spotweld
from spotweld.bench.families.models.architectures import Qwen3
from spotweld.bench.harness.timing import synchronize
from spotweld.nn import QuantizedWeight

_GROSS = 0.5
"""The least score that `Models.check` accepts. Random weights amplify every rounding error, so it
catches only gross errors and leaves accuracy to the tests."""


@dataclass(frozen=True)
class SmolLM2:
    """SmolLM2-135M, with no end-of-text token."""

    name: ClassVar[str] = "SmolLM2-135M"

    layers: int = 30
    vocabulary: int = 49152

    def build(self, device: torch.device) -> Any:
        from transformers import AutoModelForCausalLM, LlamaConfig

        config = LlamaConfig(
            num_hidden_layers=self.layers,
            hidden_size=576,
            num_attention_heads=9,
            num_key_value_heads=3,
            intermediate_size=1536,
            vocab_size=self.vocabulary,
            max_position_embeddings=8192,
            tie_word_embeddings=True,
            eos_token_id=None,
        )
        with device:
            return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


class Caller:
    """Calls a model's `generate`, greedily unless the options say otherwise."""

    def __init__(self, model: Any, **options: Any) -> None:
        self.model, self._options = model, {"do_sample": False} | options
        self.text = torch.empty(0, 0)
        """The prompts of the last call, followed by its `new_tokens`."""
        self.new_tokens = 0

    def __call__(self, prompts: Tensor, count: int, **options: Any) -> float:
        """Returns the seconds from prompts on the host to text on the host."""
        device, options = self.model.device, self._options | options
        synchronize(device)
        start = time.perf_counter()
        ids = prompts.to(device)
        mask = torch.ones_like(ids)
        text = self.model.generate(ids, attention_mask=mask, max_new_tokens=count, **options).cpu()
        seconds = time.perf_counter() - start
        self.text, self.new_tokens = text, text.shape[1] - prompts.shape[1]
        assert self.new_tokens == count, f"generate gave {self.new_tokens} tokens, not {count}"
        return seconds


class Models:
    """The stock model and one accelerated copy. A long context needs the rest of the memory."""

    def __init__(self, architecture: Qwen3 | SmolLM2, device: torch.device) -> None:
        self.vocabulary = architecture.vocabulary
        self.stock = architecture.build(device)
        self._accelerated: dict[bool, Any] = {}

    def accelerated(self, fp8: bool = False) -> Any:
        if fp8 not in self._accelerated:
            self._accelerated.clear()
            gc.collect()  # Reference cycles can hold the other copy, and its cache.
            quant = spotweld.FP8_GROUP if fp8 else None
            model = spotweld.accelerate(copy.deepcopy(self.stock), quant=quant)
            if not fp8:
                for name, weight in self.stock.named_parameters():
                    weight.data = model.get_parameter(name).data
            self._accelerated[fp8] = model
        return self._accelerated[fp8]

    @torch.no_grad()
    def check(self, caller: Caller) -> str:
        """Has the stock model score the last row of the last greedy call, and returns a note.

        Its own choices would score 1, and random tokens 0.
        """
        text, count = caller.text[-1:].to(self.stock.device), caller.new_tokens
        logits = self.stock(text[:, :-1], use_cache=False, logits_to_keep=count).logits.float()
        logits -= logits.mean(-1, keepdim=True)
        score = float(logits.gather(-1, text[:, -count:, None]).sum() / logits.amax(-1).sum())
        note = f"the stock model gives spotweld's tokens {score:.1%} of its best logits"
        assert score > _GROSS, note
        return note


def weight_bytes(model: Any) -> int:
    """Counts the weights that a step reads. It reads only a row of the embedding table."""
    table = model.get_input_embeddings().weight
    return sum(_held_bytes(weight) for weight in model.parameters() if weight is not table)


def _held_bytes(weight: Tensor) -> int:
    if isinstance(weight, QuantizedWeight):
        return weight.codes.nbytes + weight.scale.nbytes
    return weight.nbytes
