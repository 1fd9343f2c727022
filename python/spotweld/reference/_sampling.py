from typing import Any

import torch
from torch import Tensor


def _flags(mask: Tensor, vocabulary: int) -> Tensor:
    tokens = torch.arange(vocabulary, device=mask.device)
    return (mask[..., tokens // 32] >> tokens % 32 & 1).bool()


def _per_row(option: float | Tensor, like: Tensor) -> Tensor:
    return torch.as_tensor(option, dtype=like.dtype, device=like.device)[..., None]


def adjust_logits(
    logits: Tensor,
    *,
    logit_bias: Tensor | None = None,
    token_mask: Tensor | None = None,
    token_counts: Tensor | None = None,
    prompt_mask: Tensor | None = None,
    repetition_penalty: float | Tensor = 1.0,
    presence_penalty: float | Tensor = 0.0,
    frequency_penalty: float | Tensor = 0.0,
) -> Tensor:
    """Applies the bias, the penalties and the mask of `sample`, in the FP32 steps that it takes."""
    x, vocabulary = logits.float(), logits.shape[-1]
    counts = torch.zeros_like(x) if token_counts is None else token_counts.clamp(min=0).float()
    seen = counts > 0 if prompt_mask is None else (counts > 0) | _flags(prompt_mask, vocabulary)
    if logit_bias is not None:
        x = x + logit_bias.float()
    repetition = _per_row(repetition_penalty, x)
    x = torch.where(seen, torch.where(x > 0, x / repetition, x * repetition), x)
    x = x - _per_row(frequency_penalty, x) * counts - _per_row(presence_penalty, x) * (counts > 0)
    return x if token_mask is None else x.where(_flags(token_mask, vocabulary), -torch.inf)


def sampling_distribution(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    **adjustments: Any,
) -> Tensor:
    """Returns the FP64 probability that `sample` draws each token, or zeros for an invalid row.

    `adjustments` are the keywords of `adjust_logits`.
    """
    if adjustments:
        logits = adjust_logits(logits, **adjustments)
    kept, weight = _filter(logits, temperature, top_k, top_p, min_p)
    return torch.where(kept, weight / weight.where(kept, 0).sum(-1, keepdim=True), 0)


def process_logits(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    **adjustments: Any,
) -> Tensor:
    """Returns the FP64 logits whose softmax is `sampling_distribution`."""
    x = adjust_logits(logits, **adjustments).double()
    kept, _ = _filter(x, temperature, top_k, top_p, min_p)
    t = _per_row(temperature, x)
    return torch.where(kept, x / torch.where(t < 1e-5, 1, t.clamp(max=1e37)), -torch.inf)


def top_logprobs(logits: Tensor, n: int, token_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the `top_ids` and the FP64 `top_logprobs` of `sample_with_info`, for valid rows."""
    x = adjust_logits(logits, token_mask=token_mask).double()
    x, ids = torch.nn.functional.pad(x, (0, n), value=-torch.inf).sort(descending=True, stable=True)
    return ids.where(x > -torch.inf, -1)[..., :n], x.log_softmax(-1)[..., :n]


def draft_targets(logits: Tensor, draft_ids: Tensor, **options: Any) -> Tensor:
    """Returns the FP64 distribution of `verify_draft`'s token at each position that it reaches."""
    tokens = torch.arange(logits.shape[-1], device=logits.device)
    targets = []
    for position in range(logits.shape[1]):
        here = {
            name: value.expand(-1, logits.shape[1], -1)[:, position]
            if isinstance(value, Tensor) and value.dim() == 3
            else value
            for name, value in options.items()
        }
        if here.get("token_counts") is not None or here.get("prompt_mask") is not None:
            drafted = (draft_ids[:, :position, None] == tokens).sum(1)
            counts = here.get("token_counts")
            here["token_counts"] = drafted if counts is None else counts.clamp(min=0) + drafted
        targets.append(sampling_distribution(logits[:, position], **here))
    return torch.stack(targets, 1)


def _filter(
    logits: Tensor,
    temperature: float | Tensor,
    top_k: int | Tensor,
    top_p: float | Tensor,
    min_p: float | Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns whether each token is kept, and its unnormalized probability."""
    x, order = logits.double().sort(dim=-1, descending=True, stable=True)
    t, k, p, least = (_per_row(option, x) for option in (temperature, top_k, top_p, min_p))
    peak = x[..., :1]
    larger = torch.searchsorted((-x).contiguous(), (-x).contiguous())  # The count of larger logits.
    weight = torch.where(x == peak, 0, (x - peak) / t.clamp(max=1e300)).exp()

    kept = (x > -torch.inf) & ((larger < k) | (k <= 0))
    left = weight.where(kept, 0)
    ahead = (left.cumsum(-1) - left).gather(-1, larger.clamp(max=x.shape[-1] - 1))
    kept &= (ahead < p * left.sum(-1, keepdim=True)) | (larger == 0) | (p == 1)
    kept &= (weight >= least) | (least == 0)
    kept = torch.where(t < 1e-5, torch.arange(x.shape[-1], device=x.device) == 0, kept)

    kept &= (peak > -torch.inf) & (t >= 0) & (p >= 0) & (p <= 1) & (least >= 0) & (least <= 1)
    return kept.scatter(-1, order, kept), weight.scatter(-1, order, weight)
