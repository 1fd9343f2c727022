import torch
from torch import Tensor


def sampling_distribution(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> Tensor:
    """Returns the FP64 probability that `sample` draws each token, or zeros for an invalid row."""
    t, k, p, least = (
        torch.as_tensor(option, dtype=torch.float64, device=logits.device)[..., None]
        for option in (temperature, top_k, top_p, min_p)
    )
    x, order = logits.double().sort(dim=-1, descending=True, stable=True)
    peak = x[..., :1]
    larger = torch.searchsorted((-x).contiguous(), (-x).contiguous())  # The count of larger logits.
    weight = torch.where(x == peak, 0, (x - peak) / t.clamp(max=1e300)).exp()

    weight = weight * ((larger < k) | (k <= 0))
    ahead = (weight.cumsum(-1) - weight).gather(-1, larger.clamp(max=x.shape[-1] - 1))
    weight = weight * ((ahead < p * weight.sum(-1, keepdim=True)) | (larger == 0) | (p == 1))
    weight = weight * (weight >= least)
    weight = torch.where(t < 1e-5, torch.arange(x.shape[-1], device=x.device) == 0, weight)

    valid = (peak > -torch.inf) & (t >= 0) & (p >= 0) & (p <= 1) & (least >= 0) & (least <= 1)
    chance = torch.where(valid, weight / weight.sum(-1, keepdim=True), 0)
    return torch.zeros_like(chance).scatter(-1, order, chance)
