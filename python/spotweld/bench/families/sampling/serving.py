"""What a server adds to a draw: penalties, a grammar's mask, log-probabilities and speculation.

The `greedy` column is a plain argmax of the same logits, which is the least that a step can cost.
The `eager` column adjusts the logits in PyTorch and sorts them, as transformers does.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import spotweld
from spotweld import reference
from spotweld.bench.families.sampling import peers
from spotweld.bench.harness.case import OURS, Case, Options, Result
from spotweld.bench.harness.memory_bound import time_memory_bound

_WIDTH, _DRAFTS, _TOP_P = 151936, 3, 0.9


def _penalized(rows: int, device: torch.device) -> dict[str, Any]:
    seed, offset = torch.randint(2**31, (2, rows), device=device)
    return {
        "logits": (3 * torch.randn(rows, _WIDTH, device=device)).bfloat16(),
        "token_counts": (torch.rand(rows, _WIDTH, device=device) < 0.005).int(),
        "repetition_penalty": torch.full((rows,), 1.1, device=device),
        "top_p": _TOP_P,
        "seed": seed,
        "offset": offset,
    }


def _with(**options: int) -> Callable[[int, torch.device], dict[str, Any]]:
    return lambda rows, device: _penalized(rows, device) | options


def _masked(rows: int, device: torch.device) -> dict[str, Any]:
    allowed = torch.rand(rows, _WIDTH, device=device) < 0.1
    return _penalized(rows, device) | {"token_mask": spotweld.pack_token_mask(allowed)}


def _drafted(rows: int, device: torch.device) -> dict[str, Any]:
    logits = 3 * torch.randn(rows, _DRAFTS + 1, _WIDTH, device=device)
    near = logits[:, :-1] + 0.3 * torch.randn_like(logits[:, :-1])
    return _penalized(rows, device) | {
        "logits": logits.bfloat16(),
        "draft_ids": spotweld.sample(near, top_p=_TOP_P),
        "draft_probs": spotweld.sampling_distribution(near, top_p=_TOP_P),
    }


def _distribution(seed: Tensor, offset: Tensor, **inputs: Any) -> Tensor:
    return spotweld.sampling_distribution(**inputs)


def _eager(logits: Tensor, token_counts: Tensor, repetition_penalty: Tensor, **rest: Any) -> Tensor:
    x, penalty = logits.float(), repetition_penalty[:, None]
    x = torch.where(token_counts > 0, torch.where(x > 0, x / penalty, x * penalty), x)
    top_k = rest.get("top_k")
    return peers.eager(x, peers.PeerOptions(None, top_k, _TOP_P, top_k or _WIDTH, 0))


def _greedy(logits: Tensor, **_: Any) -> Tensor:
    return spotweld.sample(logits, temperature=0.0, seed=0, offset=0)


_CASES: dict[str, tuple[Callable[[int, torch.device], dict[str, Any]], Callable[..., Any]]] = {
    "penalty, top-p": (_penalized, spotweld.sample),
    "penalty, top-k 20, top-p": (_with(top_k=20), spotweld.sample),
    "penalty, mask, top-p": (_masked, spotweld.sample),
    "penalty, top-p, 5 logprobs": (_with(top_logprobs=5), spotweld.sample_with_info),
    "penalty, top-p, distribution": (_penalized, _distribution),
    f"penalty, top-p, {_DRAFTS} drafts": (_drafted, spotweld.verify_draft),
}


def _verify(function: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    """Each row's first token must be one that the filters keep, or nearly so for a peer."""
    result = function(**inputs)
    first = result[0] if isinstance(result, tuple) else result
    logits = inputs["logits"] if inputs["logits"].dim() == 2 else inputs["logits"][:, 0]
    if function is _greedy:
        assert torch.equal(first, inputs["logits"].argmax(-1)), "is not the argmax"
        return result
    names = ("token_counts", "repetition_penalty", "token_mask", "top_k")
    options = {name: inputs[name] for name in names if name in inputs}
    kept = reference.sampling_distribution(logits, top_p=_TOP_P + 0.02, **options) > 0
    if first.is_floating_point():
        assert kept[first > 0].all(), "kept a token that was filtered out"
        torch.testing.assert_close(first.sum(-1), first.new_ones(len(first)))
    else:
        ids = first.view(len(first), -1)[:, :1]
        assert kept.gather(-1, ids).all(), "drew a token that was filtered out"
    return result


def _run(name: str, rows: int, wanted: tuple[str, ...], device: torch.device) -> Result:
    make, function = _CASES[name]
    functions: dict[str, Callable[..., Any]] = {OURS: function, "greedy": _greedy}
    if "eager" in wanted and function is spotweld.sample and make is not _masked:
        functions["eager"] = _eager
    return time_memory_bound(partial(make, rows, device), functions, _verify, device)


def cases(options: Options) -> Iterator[Case]:
    devices = [("GPU", options.gpu, (1, 16)), ("CPU", torch.device("cpu"), (1,))]
    for where, device, batches in devices:
        if device is None:
            continue
        for name, rows in product(_CASES, batches):
            run = partial(_run, name, rows, options.peers, device)
            yield Case(
                f"Sampling with penalties on the {where}, µs", f"{name}, {rows} x {_WIDTH}", run
            )
