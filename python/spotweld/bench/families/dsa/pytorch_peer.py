"""The DSA block's peer: the same absorbed math in PyTorch, on a layer's own weights and cache.

It never synchronizes with the host, so a CUDA graph can hold it. It omits what the benchmarks do
not need: padding, index checks, a cache scale, and calls that mix prompts with decoding steps.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from spotweld import dsa

_E4M3 = torch.float8_e4m3fn
_ALIGNMENT = 8
"""A list of keys is padded to a multiple of this, as cuBLAS's fastest kernels need."""


class PyTorchLayer:
    def __init__(self, layer: dsa.Layer, cache: dsa.Cache) -> None:
        self.weights = {name: weight.detach() for name, weight in layer.named_parameters()}
        self.eps, self.key_eps, self.top_k = layer.eps, layer.key_eps, layer.top_k
        self.page_size, self.pool_size = cache.latents.shape[1], len(layer.ape)
        # The caches are flattened here, as the compiler copies a tensor to write through a view.
        self.latents = cache.latents.view(_E4M3).flatten(0, 1)
        self.keys, self.pools = cache.keys.flatten(0, 1), cache.pools.flatten(0, 1)

    def step(self, x: Tensor, table: Tensor, positions: Tensor) -> Tensor:
        """Decodes one token of each sequence."""
        slots = self._slots(table, positions[:, None])[:, 0]
        q, index_q, head_weights, _ = self._project_and_write(x, slots)
        # A pool that is not complete is written too. Nothing selects it until it is written again.
        own = slots // self.pool_size
        self.pools[own] = self._pooled(self.keys.unflatten(0, (-1, self.pool_size))[own])

        logits = index_q @ self._pools_in(table).mT
        chosen, valid = self._select(logits, head_weights, positions)
        return self._attend(q, self._latents_at(self._slots(table, chosen), x.dtype), valid)

    def chunk(self, x: Tensor, pages: Tensor, positions: Tensor) -> Tensor:
        """Runs a chunk of one prompt, made of whole pools. `pages` are the pages it attends to."""
        slots = self._slots(pages[None], positions[None])[0]
        q, index_q, head_weights, keys = self._project_and_write(x, slots)
        own = slots[:: self.pool_size] // self.pool_size
        self.pools[own] = self._pooled(keys.unflatten(0, (-1, self.pool_size)))

        logits = F.linear(index_q, self._pools_in(pages[None])[0])
        chosen, valid = self._select(logits, head_weights, positions)
        # Each latent is selected many times over, so it is converted before it is gathered.
        in_page = torch.arange(self.page_size, device=x.device)
        seen = self._latents_at((pages[:, None] * self.page_size + in_page).flatten(), x.dtype)
        return self._attend(q, F.embedding(chosen, seen), valid)

    def prompt(
        self,
        x: Tensor,
        table: Tensor,
        positions: Tensor,
        out: Tensor,
        size: int,
        chunk: Callable[..., Tensor] = chunk,
    ) -> Tensor:
        """Runs a prompt in chunks of `size` tokens. `chunk` may be a compiled `self.chunk`."""
        for first in range(0, len(x), size):
            part = slice(first, first + size)
            pages = table[0, : -(-max(part.stop, self.top_k) // self.page_size)]
            torch._dynamo.maybe_mark_dynamic(pages, 0)  # No other size differs among chunks.
            out[part] = chunk(self, x[part], pages, positions[part])
        return out

    def _slots(self, table: Tensor, positions: Tensor) -> Tensor:
        pages = table.gather(1, positions.long() // self.page_size)
        return pages * self.page_size + positions % self.page_size

    def _project_and_write(self, x: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns attention's queries, and the indexer's queries, head weights and gated keys."""
        w = self.weights
        rank, width = len(w["q_norm"]), w["ape"].shape[1]
        heads, latent, query_width = w["key_up"].shape
        sizes = [rank, latent, width, width]
        projected = F.linear(x, w["in_proj"]).float()
        q, kv, key, gate, head_weights = projected.split_with_sizes(
            [*sizes, projected.shape[1] - sum(sizes)], 1
        )

        codes = F.rms_norm(kv, [latent], w["kv_norm"], self.eps).clamp(-448, 448).to(_E4M3)
        if torch.compiler.is_compiling():
            self.latents[slots] = codes
        else:
            self.latents.view(torch.uint8)[slots] = codes.view(torch.uint8)
        key = F.layer_norm(key, [width], w["key_norm_weight"], w["key_norm_bias"], self.key_eps)
        keys = torch.cat([key, gate], 1).to(x.dtype)
        self.keys[slots] = keys

        queries = F.linear(F.rms_norm(q, [rank], w["q_norm"], self.eps).to(x.dtype), w["q_proj"])
        q, index_q = queries[:, : heads * query_width], queries[:, heads * query_width :]
        index_q = index_q.unflatten(1, (-1, width)).contiguous()
        return q.unflatten(1, (heads, -1)), index_q, head_weights, keys

    def _pooled(self, members: Tensor) -> Tensor:
        keys, gates = members.float().chunk(2, -1)
        return ((gates + self.weights["ape"]).softmax(1) * keys).sum(1).to(members.dtype)

    def _pools_in(self, table: Tensor) -> Tensor:
        by_page = self.pools.view(-1, self.page_size // self.pool_size * self.pools.shape[1])
        return F.embedding(table, by_page).view(len(table), -1, self.pools.shape[1])

    def _latents_at(self, slots: Tensor, dtype: torch.dtype) -> Tensor:
        if torch.compiler.is_compiling():
            return self.latents[slots].to(dtype)
        return F.embedding(slots, self.latents.view(torch.uint8)).view(_E4M3).to(dtype)

    def _select(self, logits: Tensor, weights: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the selected positions and a mask of the valid ones.

        The scores are left unscaled, because only their order matters.
        """
        if torch.compiler.is_compiling():
            scores = (logits.float().relu() * weights[:, :, None]).sum(1)
        else:
            scores = (weights[:, None].to(logits.dtype) @ logits.relu_())[:, 0].float()

        def up_to(count: int) -> Tensor:
            return torch.arange(count, device=logits.device)

        complete = (positions[:, None] + 1) // self.pool_size
        scores = torch.where(up_to(scores.shape[1]) < complete, scores, -torch.inf)
        best = scores.topk(self.top_k // self.pool_size, sorted=False).indices
        pooled = (best[:, :, None] * self.pool_size + up_to(self.pool_size)).flatten(1)
        padding = -(self.top_k + self.pool_size - 1) % _ALIGNMENT
        tail = complete * self.pool_size + up_to(self.pool_size - 1 + padding)
        valid = torch.cat([pooled < complete * self.pool_size, tail <= positions[:, None]], 1)
        return torch.cat([pooled, tail], 1) * valid, valid

    def _attend(self, q: Tensor, latents: Tensor, valid: Tensor) -> Tensor:
        w = self.weights
        absorbed = (q.transpose(0, 1) @ w["key_up"].mT).transpose(0, 1)
        logits = (absorbed * q.shape[2] ** -0.5) @ latents.mT
        mixed = logits.masked_fill_(~valid[:, None], -torch.inf).softmax(-1) @ latents
        values = (mixed.transpose(0, 1) @ w["value_up"].mT).transpose(0, 1)
        return F.linear(values.flatten(1), w["out_proj"])
