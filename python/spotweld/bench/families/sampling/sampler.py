"""`sample` from raw logits, at the vocabulary sizes of real models.

The `spotweld` column follows PyTorch's generator, which in a CUDA graph takes a launch to make the
random key. The `seeded` column passes a seed and an offset for each row, as FlashInfer is given its
seed, and is one launch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor

import spotweld
from spotweld import reference
from spotweld.bench.families.sampling import model_logits, peers
from spotweld.bench.harness.case import MEMORY_TABLE, OURS, Case, Options, Result
from spotweld.bench.harness.memory_bound import time_memory_bound
from spotweld.bench.harness.overheads import peak_memory
from spotweld.bench.harness.timing import keep_fastest

_SPREADS = {"peaked": 3.0, "flat": 0.3}
"""The standard deviation of the logits."""
_ZIPF = "Zipf"
"""Peaked logits whose probabilities also fall as 1 / id, as in a vocabulary sorted by frequency."""
_REAL = "SmolLM2"
"""Rows picked at random from a pretrained model's logits."""
_FILTERS: dict[str, dict[str, Any]] = {
    "top-k 50": {"top_k": 50},
    "top-p 0.9": {"top_p": 0.9},
    "both": {"top_k": 50, "top_p": 0.9},
    "mixed": {
        "temperature": (0.0, 0.6, 0.7, 1.0, 1.0),
        "top_k": (0, 20, 40, 50, 100),
        "top_p": (0.8, 0.9, 0.95, 1.0),
    },
}
"""Where an option is a tuple, each row takes one of its values at random."""


@dataclass(frozen=True)
class _Settings:
    filters: dict[str, Any]
    key: dict[str, Tensor]
    for_peers: peers.PeerOptions


def _for_peers(filters: dict[str, Any], width: int) -> peers.PeerOptions:
    temperature, k, p = (filters.get(name) for name in ("temperature", "top_k", "top_p"))
    if temperature is not None and k is not None:
        k = torch.where(temperature == 0, 1, torch.where(k == 0, width, k)).int()
        temperature = torch.where(temperature == 0, 1, temperature)
    largest_k = width if k is None else int(torch.as_tensor(k).max())
    return peers.PeerOptions(temperature, k, p, largest_k, int(torch.randint(2**31, ())))


def _verify(function: Callable[..., Tensor], inputs: dict[str, Any]) -> Tensor:
    """Peers split ties and sum in FP32, so their nucleus may be a little larger."""
    ids = function(**inputs)
    filters = dict(inputs["settings"].filters)
    filters["top_p"] = (torch.as_tensor(filters.get("top_p", 1.0)) + 0.02).clamp(max=1)
    if "temperature" in filters:
        filters["temperature"] = filters["temperature"].clamp(min=1e-4)  # This keeps ties.
    probs = reference.sampling_distribution(inputs["logits"], **filters)
    assert probs.gather(-1, ids.long()[:, None]).all(), "drew a token that was filtered out"
    return ids


def _with_settings(sampler: peers.Sampler, logits: Tensor, settings: _Settings) -> Tensor:
    return sampler(logits, settings.for_peers)


@dataclass(frozen=True)
class _Problem:
    width: int
    dtype: torch.dtype
    filters: str
    rows: int
    spread: str

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.filters}, {self.rows} x {self.width}, {dtype}, {self.spread}"

    def logits(self, device: torch.device) -> Tensor:
        if self.spread == _REAL:
            rows = model_logits.logits().to(device)
            return rows[torch.randint(len(rows), (self.rows,), device=device)]
        logits = torch.randn(self.rows, self.width, device=device)
        logits *= _SPREADS.get(self.spread, _SPREADS["peaked"])
        if self.spread == _ZIPF:
            logits -= torch.arange(self.width, device=device).log1p()
        return logits

    def make(self, device: torch.device) -> dict[str, Any]:
        def per_row(values: tuple[float, ...]) -> Tensor:
            return torch.tensor(values)[torch.randint(len(values), (self.rows,))].to(device)

        filters = {
            name: per_row(value) if isinstance(value, tuple) else value
            for name, value in _FILTERS[self.filters].items()
        }
        seed, offset = torch.randint(2**31, (2, self.rows), device=device)
        key = {"seed": seed, "offset": offset}
        settings = _Settings(filters, key, _for_peers(filters, self.width))
        return {"logits": self.logits(device).to(self.dtype), "settings": settings}

    def implementations(
        self, wanted: tuple[str, ...], on_gpu: bool
    ) -> dict[str, Callable[..., Tensor]]:
        functions: dict[str, Callable[..., Tensor]] = {
            OURS: lambda logits, settings: spotweld.sample(logits, **settings.filters)
        }
        if on_gpu:
            functions["seeded"] = lambda logits, settings: spotweld.sample(
                logits, **settings.filters, **settings.key
            )
        if "eager" in wanted:
            functions["eager"] = partial(_with_settings, peers.eager)
        if "flashinfer" in wanted and on_gpu:
            filters = _FILTERS[self.filters]
            samplers = peers.flashinfer_samplers("top_k" in filters, "top_p" in filters)
            for name, sampler in samplers.items():
                functions[f"flashinfer ({name})"] = partial(_with_settings, sampler)
        return functions

    def run(self, wanted: tuple[str, ...], device: torch.device) -> Result:
        implementations = self.implementations(wanted, device.type == "cuda")
        result = time_memory_bound(partial(self.make, device), implementations, _verify, device)
        samplers = [name for name in result.values if name.startswith("flashinfer")]
        keep_fastest(result.values, samplers, "flashinfer")
        return result


def _memory(device: torch.device) -> Result:
    logits = torch.randn(256, 151936, device=device)
    return peak_memory(lambda: spotweld.sample(logits, top_k=50, top_p=0.9), device)


def cases(options: Options) -> Iterator[Case]:
    dtypes = (torch.float32, torch.bfloat16)
    if options.gpu is not None:
        real = [_REAL] if model_logits.is_available() else []
        if not real:
            options.skipped.append(f"real logits, which need `hf download {model_logits.MODEL}`")
        for sizes in chain(
            product((32000, 151936, 262144), dtypes, _FILTERS, (1, 16, 64, 256), _SPREADS),
            product([151936], [torch.bfloat16], ("both", "mixed"), (1, 64), [_ZIPF]),
            product([model_logits.VOCABULARY], [torch.bfloat16], _FILTERS, (1, 16, 64, 256), real),
        ):
            problem = _Problem(*sizes)
            run = partial(problem.run, options.peers, options.gpu)
            yield Case("Sampling on the GPU, µs", str(problem), run)
        yield Case(MEMORY_TABLE, "sample, 256 x 151936", partial(_memory, options.gpu))
    for (dtype, spread), filters, rows in product(
        zip(dtypes, _SPREADS, strict=True), _FILTERS, (1, 64)
    ):
        problem = _Problem(151936, dtype, filters, rows, spread)
        run = partial(problem.run, options.peers, torch.device("cpu"))
        yield Case("Sampling on the CPU, µs", str(problem), run)
