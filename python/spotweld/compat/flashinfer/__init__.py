"""FlashInfer's operators, at its module paths: `import spotweld.compat.flashinfer as flashinfer`.

`enable_pdl` and `backend` are accepted and have no effect.
"""

from spotweld.compat.flashinfer import activation, diffusion_ops, norm, rope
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

__all__ = [
    "activation",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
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
    "norm",
    "rmsnorm",
    "rmsnorm_quant",
    "rope",
    "silu_and_mul",
]
