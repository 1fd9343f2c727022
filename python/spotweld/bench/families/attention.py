"""The attention kernel that `accelerate` gives Wan, beside PyTorch's and FlashAttention-3.

A case is one BF16 sequence with no mask, and its shape is queries x keys x heads x head dim. Every
implementation gets `[tokens, heads, head dim]` tensors, which is how Wan's projections leave them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from spotweld._blocks.dit.dense_attention import attend, is_offered
from spotweld.bench.harness.case import OURS, Case, Function, Options, Result
from spotweld.bench.harness.peers import left_out
from spotweld.bench.harness.spot_check import checked_rows, spot_check
from spotweld.bench.harness.timing import Call, keep_fastest, rotation_size, time_interleaved

_HEAD_DIM = 128
_TEXT_TOKENS = 512
_MODELS = {"Wan 2.1 1.3B": (32760, 12), "Wan 2.2 5B": (27280, 24), "Wan 2.1 14B": (32760, 40)}
"""Video tokens and heads. Wan 2.1 makes 81 frames of 832 x 480, and 2.2 makes 121 of 1280 x 704."""
_SDPA_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
"""PyTorch does not always pick its fastest back end, so `eager` is the faster of these two."""


def _ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend(q[None], k[None], v[None])[0]


def _sdpa(backend: SDPBackend, *qkv: Tensor) -> Tensor:
    q, k, v = (x[None].transpose(1, 2) for x in qkv)
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)[0]


def _flash_attention_3(q_offsets: Tensor, k_offsets: Tensor, *qkv: Tensor) -> Tensor:
    """Calls the build that vLLM ships, which takes only packed sequences with their offsets."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    q, k, v = qkv
    out: Tensor = flash_attn_varlen_func(
        q, k, v, len(q), q_offsets, len(k), k_offsets, causal=False, fa_version=3
    )
    return out


def _exact(*qkv: Tensor) -> Tensor:
    q, k, v = (x.double().transpose(0, 1) for x in qkv)
    weights = torch.softmax(q @ k.mT * _HEAD_DIM**-0.5, -1)
    return (weights @ v).transpose(0, 1)


@dataclass(frozen=True)
class Attention:
    queries: int
    keys: int
    heads: int

    def __str__(self) -> str:
        return f"{self.queries} x {self.keys} x {self.heads} x {_HEAD_DIM}"

    def _inputs(self, device: torch.device) -> list[Tensor]:
        random = partial(torch.randn, dtype=torch.bfloat16, device=device)
        return [random(n, self.heads, _HEAD_DIM) for n in (self.queries, self.keys, self.keys)]

    def _peers(self, peers: tuple[str, ...], device: torch.device) -> dict[str, Function]:
        functions: dict[str, Function] = {}
        if "eager" in peers:
            functions |= {name: partial(_sdpa, backend) for name, backend in _SDPA_BACKENDS.items()}
        if "flash_attn_3" in peers:
            offsets = [
                torch.tensor([0, tokens], dtype=torch.int32, device=device)
                for tokens in (self.queries, self.keys)
            ]
            functions["flash_attn_3"] = partial(_flash_attention_3, *offsets)
        return functions

    def run(self, peers: tuple[str, ...], device: torch.device) -> Result:
        q, k, v = first = self._inputs(device)
        copies = rotation_size(2 * q.nbytes + k.nbytes + v.nbytes) - 1
        sets = [first, *(self._inputs(device) for _ in range(copies))]
        rows = checked_rows(self.queries, device)
        exact = _exact(q[rows], k, v)

        def verified(name: str, function: Function) -> dict[str, list[Call]]:
            calls: dict[str, list[Call]] = {name: [partial(function, *qkv) for qkv in sets]}
            spot_check(calls, rows, exact)
            return calls

        calls, notes = verified(OURS, _ours), []
        for name, function in self._peers(peers, device).items():
            try:
                calls |= verified(name, function)
            except Exception as error:
                notes.append(left_out(name, error))

        times = time_interleaved(calls, device)
        if backends := [name for name in _SDPA_BACKENDS if name in times]:
            notes.append(f"eager is SDPA's {min(backends, key=times.__getitem__)} back end")
            keep_fastest(times, backends, "eager")
        flops = 4 * self.queries * self.keys * self.heads * _HEAD_DIM
        return Result(times, notes=notes, flops=flops)


def cases(options: Options) -> Iterator[Case]:
    """Only Hopper has the kernel, so other machines have no cases."""
    if options.gpu is None or not is_offered(options.gpu, torch.bfloat16, _HEAD_DIM):
        return
    for model, (tokens, heads) in _MODELS.items():
        for kind, keys in (("self", tokens), ("cross", _TEXT_TOKENS)):
            problem = Attention(tokens, keys, heads)
            run = partial(problem.run, options.peers, options.gpu)
            yield Case("Attention on the GPU, µs", f"{model}, {kind}-attention, {problem}", run)
