"""The peers of attention: the back ends of PyTorch's SDPA, and FlashAttention-3."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from spotweld.bench.families.attention.shapes import PAGE_SIZE, Shape
from spotweld.bench.harness.case import Function

_GRAPH_SPLITS = 32
"""The limit on splits that vLLM gives FlashAttention-3 when it decodes in a CUDA graph."""


def _sdpa(backend: SDPBackend, shape: Shape, *qkv: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    with sdpa_kernel(backend):
        out = F.scaled_dot_product_attention(
            q, k, v, is_causal=shape.is_masked, enable_gqa=shape.heads != shape.kv_heads
        )
    return out.transpose(1, 2)


def _sdpa_by_groups(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Passes one token's heads as the queries of their KV head, which is then read only once."""
    groups = q[:, 0].unflatten(1, (k.shape[2], -1))
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(groups, k.transpose(1, 2), v.transpose(1, 2))


def sdpa(backend: SDPBackend, shape: Shape) -> dict[str, Function]:
    """Returns the ways to call one back end, which take batched tensors."""
    name = f"SDPA's {'cuDNN' if backend == SDPBackend.CUDNN_ATTENTION else 'flash'} back end"
    settings: dict[str, Function] = {name: partial(_sdpa, backend, shape)}
    if shape.queries == 1:
        settings[f"{name}, and grouped heads as queries"] = partial(_sdpa_by_groups, backend)
    return settings


@dataclass
class _FlashAttention3:
    """One setting of the build that vLLM ships, which takes only packed queries."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    block_table: Tensor | None
    splits: int
    """The most parts that a sequence's keys are split into. With 0 the library chooses."""
    scheduled: bool
    """Whether the work is scheduled beforehand and untimed, as vLLM does once for all layers."""

    def __str__(self) -> str:
        return f"num_splits={self.splits}" + ", scheduled beforehand" * self.scheduled

    @cached_property
    def _keywords(self) -> dict[str, object]:
        """The first call builds these tensors, so a CUDA graph does not hold that work."""
        from vllm.vllm_flash_attn import get_scheduler_metadata

        shape, lengths = self.shape, self.shape.key_lengths(self.device)
        keywords: dict[str, object] = {
            "max_seqlen_q": shape.queries,
            "max_seqlen_k": shape.keys,
            "cu_seqlens_q": shape.offsets(shape.queries, self.device),
            "causal": shape.causal,
            "num_splits": self.splits,
        }
        if self.scheduled:
            keywords["scheduler_metadata"] = get_scheduler_metadata(
                batch_size=shape.batch,
                num_heads_q=shape.heads,
                num_heads_kv=shape.kv_heads,
                headdim=shape.qk_dim,
                headdim_v=shape.v_dim,
                cache_seqlens=lengths,
                qkv_dtype=self.dtype,
                page_size=None if self.block_table is None else PAGE_SIZE,
                **keywords,
            )
        if self.block_table is None:
            return keywords | {"cu_seqlens_k": shape.offsets(shape.keys, self.device)}
        return keywords | {"seqused_k": lengths, "block_table": self.block_table}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        out: Tensor = flash_attn_varlen_func(q, k, v, fa_version=3, **self._keywords)
        return out


def flash_attention_3(
    shape: Shape, dtype: torch.dtype, device: torch.device, block_table: Tensor | None = None
) -> dict[str, Function]:
    """Returns the settings that may be its fastest. Only decoding gains from a choice of splits."""
    choices = (0, 1, _GRAPH_SPLITS) if shape.queries == 1 else (0,)
    settings = [
        _FlashAttention3(shape, dtype, device, block_table, splits, scheduled)
        for splits in choices
        for scheduled in (False, True)
    ]
    return {str(setting): setting for setting in settings}
