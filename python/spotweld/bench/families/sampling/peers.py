"""The ways in which eager PyTorch and FlashInfer get from logits to tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor


@dataclass(frozen=True)
class PeerOptions:
    """Options in the peers' terms. A greedy row has k = 1, and a row with no top-k keeps all."""

    temperature: Tensor | None
    top_k: int | Tensor | None
    top_p: float | Tensor | None
    largest_k: int
    seed: int


Sampler = Callable[[Tensor, PeerOptions], Tensor]


def _column(value: float | Tensor) -> float | Tensor:
    return value[:, None] if isinstance(value, Tensor) else value


def _tempered(logits: Tensor, options: PeerOptions) -> Tensor:
    return logits if options.temperature is None else logits / options.temperature[:, None]


def eager(logits: Tensor, options: PeerOptions) -> Tensor:
    """Sorts only what k needs, and draws by the Gumbel-max trick, which beats `multinomial`."""
    if options.largest_k < logits.shape[-1]:
        values, ids = logits.topk(options.largest_k)
    else:
        values, ids = logits.sort(descending=True)
    values = _tempered(values, options)
    if isinstance(options.top_k, Tensor):
        ranks = torch.arange(values.shape[-1], device=values.device)
        values = values.masked_fill(ranks >= options.top_k[:, None], -torch.inf)
    probs = values.softmax(-1, dtype=torch.float32)
    if options.top_p is not None:
        probs = probs.masked_fill(probs.cumsum(-1) - probs >= _column(options.top_p), 0)
    perturbed = probs / torch.empty_like(probs).exponential_()
    return ids.gather(-1, perturbed.argmax(-1, keepdim=True))[:, 0]


def flashinfer_samplers(has_k: bool, has_p: bool) -> dict[str, Sampler]:
    """Returns every way that FlashInfer offers, because the fastest depends on the case.

    Each gets its seed by value, which costs no launch, though a replayed graph repeats its draws.
    """
    import flashinfer
    from flashinfer import sampling

    def from_logits(logits: Tensor, o: PeerOptions) -> Tensor:
        bound = {"top_k_max": o.largest_k} if isinstance(o.top_k, Tensor) else {}
        ids: Tensor = sampling.top_k_top_p_sampling_from_logits(
            _tempered(logits, o), o.top_k, o.top_p if has_p else 1.0, seed=o.seed, offset=0, **bound
        )
        return ids

    def selecting(logits: Tensor, o: PeerOptions) -> Tensor:
        values, ids = flashinfer.top_k(logits, o.top_k)
        places = sampling.sampling_from_logits(values.float(), seed=o.seed, offset=0)
        return torch.gather(ids, -1, places[:, None])[:, 0]

    def rejecting(softmax: Sampler, logits: Tensor, o: PeerOptions) -> Tensor:
        sampler = getattr(sampling, "top_k_" * has_k + "top_p_" * has_p + "sampling_from_probs")
        filters = [value for value in (o.top_k, o.top_p) if value is not None]
        ids: Tensor = sampler(softmax(logits, o), *filters, seed=o.seed, offset=0)
        return ids

    def clustered(softmax: Sampler, logits: Tensor, o: PeerOptions) -> Tensor:
        ids: Tensor = flashinfer.cake_top_k_top_p_sampling_from_probs(
            softmax(logits, o),
            o.top_k,
            o.top_p if has_p else 1.0,
            top_k_max=o.largest_k,
            philox_seed=o.seed,
            philox_offset=0,
        )
        return ids

    softmaxes: dict[str, Sampler] = {
        "its softmax": lambda logits, o: sampling.softmax(logits, o.temperature),
        "torch.softmax": lambda logits, o: _tempered(logits, o).softmax(-1, dtype=torch.float32),
    }
    samplers: dict[str, Sampler] = {"from logits": from_logits} if has_k else {}
    if has_k and not has_p:
        samplers["top_k"] = selecting
    for name, softmax in softmaxes.items():
        samplers[f"{name}, from probs"] = partial(rejecting, softmax)
        if has_k and hasattr(flashinfer, "cake_top_k_top_p_sampling_from_probs"):
            samplers[f"{name}, cake"] = partial(clustered, softmax)
    return samplers
