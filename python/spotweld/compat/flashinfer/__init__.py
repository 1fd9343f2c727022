"""FlashInfer's norms, activations, RoPE and samplers, with its signatures and module paths.

Use `import spotweld.compat.flashinfer as flashinfer`. The functions take any width and strides, and
float32, float16 or bfloat16, on the CPU or a GPU. They sum in another order than FlashInfer's, so a
result can differ in its last bit. `enable_pdl` and `backend` are accepted and have no effect.
"""

from spotweld.compat.flashinfer import activation, diffusion_ops, norm, rope, sampling
from spotweld.compat.flashinfer.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from spotweld.compat.flashinfer.norm import (
    fused_add_rmsnorm,
    fused_add_rmsnorm_quant,
    fused_dit_gate_residual_layernorm_gamma_beta,
    fused_dit_gate_residual_layernorm_scale_shift,
    fused_dit_residual_layernorm_scale_shift,
    fused_qk_rmsnorm_rope,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    layernorm,
    rmsnorm,
    rmsnorm_quant,
)
from spotweld.compat.flashinfer.rope import (
    apply_rope_with_cos_sin_cache,
    apply_rope_with_cos_sin_cache_inplace,
)
from spotweld.compat.flashinfer.sampling import (
    chain_speculative_sampling,
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    softmax,
    top_k_mask_logits,
    top_k_renorm_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_renorm_probs,
    top_p_sampling_from_probs,
)

__all__ = [
    "activation",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "chain_speculative_sampling",
    "diffusion_ops",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "fused_dit_gate_residual_layernorm_gamma_beta",
    "fused_dit_gate_residual_layernorm_scale_shift",
    "fused_dit_residual_layernorm_scale_shift",
    "fused_qk_rmsnorm_rope",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "min_p_sampling_from_probs",
    "norm",
    "rmsnorm",
    "rmsnorm_quant",
    "rope",
    "sampling",
    "sampling_from_logits",
    "sampling_from_probs",
    "silu_and_mul",
    "softmax",
    "top_k_mask_logits",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]
