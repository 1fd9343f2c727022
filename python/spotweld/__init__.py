"""Fused inference operators for LLMs and video diffusion.

Most operators are also exported at the top level, as `spotweld.rmsnorm` is. These rules apply to
all of them, unless an operator says otherwise.

**Tensors.** Inputs are float32, float16 or bfloat16, on the CPU or a GPU. They may be empty, and
may have any strides and up to 16 dimensions (13 for MXFP8 and NVFP4). An operator refuses a
DTensor: pass `to_local()` of one that has whole rows on each rank.

**Outputs.** `out=` is written and returned. It may be one of the inputs only where the operator
says so. Any other overlap raises `ValueError`. Separate rows or columns of one buffer are accepted,
but the check is cautious and refuses some finely interleaved views.

**Quantized outputs.** With `quant=scheme`, an operator returns a `Quantized`, and its `out=` must
be one too. `quant_scale` and `quant_global_scale` are the `scale` and `global_scale` of `quantize`.
NVFP4 requires `quant_global_scale`. If a dynamic scale covers more than one row, the operator
writes a temporary tensor and quantizes that. A row's result then depends on the other rows.

**Launches.** On a GPU, a call launches one kernel. It takes more if more than three leading
dimensions have strides that cannot be merged.

**Accuracy.** An exponential below `2^-126` may count as zero. Operators give the same bits on every
CPU back end, with any number of threads. The exceptions are attention and `linear` in bfloat16, as
they may use a CPU's bfloat16 instructions. AMX rounds in its own way, and both it and AMD's
instructions count subnormal numbers as zero. `SPOTWELD_CPU_ISA=avx2` turns them off.

**Autograd.** Inputs may require grad, but a backward pass raises an error, as do `vmap` and
forward-mode gradients. If `out=` is a view from `split` or `unbind` of a buffer outside the
autograd graph, it stays outside the graph.

**Numbers under `torch.compile`.** A number such as `eps` may be Python's or NumPy's. The compiler
treats it as a constant until it changes, and then compiles once more for all values. With
`dynamic=True`, the first compilation serves all values. With `mode="reduce-overhead"`, an operator
whose float has changed runs outside the CUDA graphs. With both settings together, every float is a
constant, so pass a changing sampler option or cache scale as a tensor.

**Memory.** Spotweld keeps 1 MB for each thread that runs a matmul or attention on the CPU, 256 KB
for each 16-bit dtype of the CPU's exact GELU, and one page of host memory through which GPU kernels
report errors.
"""

from spotweld import (
    _backends,
    activation,
    compat,
    dsa,
    fmha,
    gemm,
    nn,
    norm,
    quant,
    reference,
    rope,
    sampling,
)
from spotweld._core.faults import check
from spotweld._core.native import BUILD as _BUILD
from spotweld.activation import geglu, gelu, softmax, swiglu
from spotweld.fmha import attention, merge_attention, paged_attention, write_kv_cache
from spotweld.gemm import gated_linear, gated_scaled_mm, grouped_scaled_mm, linear, scaled_mm
from spotweld.integrations import Report, accelerate, register_family, report
from spotweld.norm import (
    add_layernorm,
    add_rmsnorm,
    fused_dit_gate_residual_layernorm_gamma_beta,
    fused_dit_gate_residual_layernorm_scale_shift,
    fused_dit_residual_layernorm_scale_shift,
    gated_residual,
    layernorm,
    modulated_layernorm,
    rmsnorm,
)
from spotweld.quant import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    MXFP8,
    NVFP4,
    Quantized,
    Scheme,
    dequantize,
    quantize,
    to_e4m3fnuz,
)
from spotweld.rope import (
    apply_rotary_pos_emb,
    precompute_rope_embeddings,
    qk_norm_rope,
    qk_norm_rope_and_cache,
)
from spotweld.sampling import (
    SampleInfo,
    SampleInfoWithTop,
    pack_token_mask,
    process_logits,
    sample,
    sample_with_info,
    sampling_distribution,
    top_k_sampling,
    top_p_sampling,
    verify_draft,
)

_backends.register()

__version__: str = _BUILD["version"]

__all__ = [
    "FP8_BLOCK",
    "FP8_GROUP",
    "FP8_ROW",
    "FP8_TENSOR",
    "MXFP8",
    "NVFP4",
    "Quantized",
    "Report",
    "SampleInfo",
    "SampleInfoWithTop",
    "Scheme",
    "accelerate",
    "activation",
    "add_layernorm",
    "add_rmsnorm",
    "apply_rotary_pos_emb",
    "attention",
    "check",
    "compat",
    "dequantize",
    "dsa",
    "fmha",
    "fused_dit_gate_residual_layernorm_gamma_beta",
    "fused_dit_gate_residual_layernorm_scale_shift",
    "fused_dit_residual_layernorm_scale_shift",
    "gated_linear",
    "gated_residual",
    "gated_scaled_mm",
    "geglu",
    "gelu",
    "gemm",
    "grouped_scaled_mm",
    "layernorm",
    "linear",
    "merge_attention",
    "modulated_layernorm",
    "nn",
    "norm",
    "pack_token_mask",
    "paged_attention",
    "precompute_rope_embeddings",
    "process_logits",
    "qk_norm_rope",
    "qk_norm_rope_and_cache",
    "quant",
    "quantize",
    "reference",
    "register_family",
    "report",
    "rmsnorm",
    "rope",
    "sample",
    "sample_with_info",
    "sampling",
    "sampling_distribution",
    "scaled_mm",
    "softmax",
    "swiglu",
    "to_e4m3fnuz",
    "top_k_sampling",
    "top_p_sampling",
    "verify_draft",
    "write_kv_cache",
]
