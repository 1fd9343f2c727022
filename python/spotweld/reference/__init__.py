"""Every operator in plain PyTorch, written to be read rather than to be fast.

Arithmetic is in FP64 and results are not rounded, except where a number format prescribes FP32
steps. The tests compare the kernels with these functions, and you can do the same.
"""

from spotweld.reference._activation import geglu, gelu, swiglu
from spotweld.reference._attention import attention, merge_attention, paged_attention
from spotweld.reference._dsa import latent_gather, latent_write
from spotweld.reference._dsa_block import (
    head_linear,
    index_scores,
    index_write,
    pool_keys,
    select_tokens,
    sparse_attention,
)
from spotweld.reference._gemm import (
    gated_linear,
    gated_scaled_mm,
    grouped_scaled_mm,
    linear,
    scaled_mm,
)
from spotweld.reference._kv_cache import qk_norm_rope_and_cache, write_kv_cache
from spotweld.reference._norm import (
    add_layernorm,
    add_rmsnorm,
    gated_residual,
    layernorm,
    modulated_layernorm,
    rmsnorm,
)
from spotweld.reference._quant import dequantize, quantize, swizzle_scales, unswizzle_scales
from spotweld.reference._rope import apply_rotary_pos_emb, precompute_rope_embeddings, qk_norm_rope
from spotweld.reference._sampling import (
    adjust_logits,
    draft_targets,
    process_logits,
    sampling_distribution,
    top_logprobs,
)
from spotweld.reference._softmax import softmax

__all__ = [
    "add_layernorm",
    "add_rmsnorm",
    "adjust_logits",
    "apply_rotary_pos_emb",
    "attention",
    "dequantize",
    "draft_targets",
    "gated_linear",
    "gated_residual",
    "gated_scaled_mm",
    "geglu",
    "gelu",
    "grouped_scaled_mm",
    "head_linear",
    "index_scores",
    "index_write",
    "latent_gather",
    "latent_write",
    "layernorm",
    "linear",
    "merge_attention",
    "modulated_layernorm",
    "paged_attention",
    "pool_keys",
    "precompute_rope_embeddings",
    "process_logits",
    "qk_norm_rope",
    "qk_norm_rope_and_cache",
    "quantize",
    "rmsnorm",
    "sampling_distribution",
    "scaled_mm",
    "select_tokens",
    "softmax",
    "sparse_attention",
    "swiglu",
    "swizzle_scales",
    "top_logprobs",
    "unswizzle_scales",
    "write_kv_cache",
]
