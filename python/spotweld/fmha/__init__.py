"""Fused multi-head attention, over plain tensors or a paged cache of keys and values.

For each query and head, the result is `softmax(scale * q @ k.T) @ v` over the keys that the query
sees. The number of query heads is any multiple `G` of the number of KV heads, and query head `h`
reads KV head `h // G`. The head sizes `D` of the keys and `Dv` of the values are at most 512.

**Positions.** Queries are aligned with the last keys of their sequence. So with `Q` queries and `K`
keys, query `i` is at position `i + K - Q`. PyTorch's `is_causal` aligns them with the first keys.

**Accuracy.** Scores may be up to 2e38, and sums are in FP32. On a GPU's tensor cores, the softmax
weights are rounded to 16 bits before they multiply the values. A CPU with AMX does the same for a
sequence of more than 16 queries over bfloat16 keys, and treats subnormal numbers as zero.

**Unseen keys.** A query that sees no key gives zeros. Keys, values and page ids that no query of
their sequence sees are never used, so they may hold anything. A NaN among the other keys and values
may reach every query of that sequence and KV head.

**Reproducibility.** A sequence's bits do not depend on the rest of the batch. If it has at most 16
queries, each gets the bits that it would get if it were decoded alone.

**Lengths.** Lengths, offsets and page ids are int32 or int64 tensors that stay on the device, so
one CUDA graph serves every length. A value out of range is an error.

**Speed.** The fast GPU kernels need float16 or bfloat16, and head sizes up to 256. Each head must
be contiguous, start on a multiple of 16 bytes, and be a multiple of 16 bytes long. Anything else is
much slower. A call allocates scratch memory, and may launch several kernels.
"""

from spotweld.fmha._attention import attention, paged_attention
from spotweld.fmha._cache import write_kv_cache
from spotweld.fmha._merge import merge_attention

__all__ = ["attention", "merge_attention", "paged_attention", "write_kv_cache"]
