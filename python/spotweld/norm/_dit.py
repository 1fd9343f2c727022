"""FlashInfer's three diffusion transformer (DiT) norms, built on `modulated_layernorm`."""

import re
from typing import Any

import torch
from torch import Tensor

from spotweld._core.dispatch import Tensors, require_tensor, require_tensors
from spotweld._core.quantized import Quantized
from spotweld._core.scheme import MXFP8, NVFP4, values_per_byte
from spotweld.norm._modulated import norm_into, norm_into_new


def fused_dit_gate_residual_layernorm_gamma_beta(
    input: Tensor,
    residual: Tensor,
    gate: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    gate_bias: Tensor | None = None,
    epsilon: float = 1e-6,
    use_nvfp4: bool = False,
    use_mxfp8: bool = False,
    global_scaling_factor: Tensor | None = None,
    input_global_scaling_factor: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    sf_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `r = residual + input * (gate + gate_bias)` and `LayerNorm(r) * gamma + beta`.

    This is `modulated_layernorm` with FlashInfer's signature, and it takes the same shapes and
    dtypes. For an `input` of `[B, S, H]`, `gate` may also be `[B * S, H]`.

    Args:
        use_nvfp4, use_mxfp8: Quantize the norm, and return its codes packed into int32 words:
            `[..., H / 8]` for NVFP4 and `[..., H / 4]` for MXFP8. `H` must divide evenly.
        global_scaling_factor: NVFP4's global scale, as a float32 tensor of one element. It is
            required with `use_nvfp4`, and ignored otherwise.
        input_global_scaling_factor: A float32 tensor of one element that multiplies `input`.
        residual_out, norm_out: Buffers for the two results. Each may be `input` or `residual`.
        sf_out: A uint8 buffer for the scales, in the swizzled layout that `Quantized` describes. It
            is required for a quantized norm, and ignored otherwise.
    """
    operator = "fused_dit_gate_residual_layernorm_gamma_beta"
    if gamma is None or beta is None:
        require_tensors(operator, gamma=gamma, beta=beta)
    if getattr(gate, "ndim", 2) == 2:
        (gate,) = _by_token(operator, input, gate=gate)
    return _dit(
        operator,
        (input, residual, gate, gate_bias, input_global_scaling_factor),
        (gamma, beta, None, None, None, None),
        epsilon,
        residual_out,
        (use_nvfp4, use_mxfp8, global_scaling_factor, norm_out, sf_out),
    )


def fused_dit_gate_residual_layernorm_scale_shift(
    input: Tensor,
    residual: Tensor,
    gate: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    gate_bias: Tensor | None = None,
    scale_bias: Tensor | None = None,
    shift_bias: Tensor | None = None,
    epsilon: float = 1e-6,
    use_nvfp4: bool = False,
    use_mxfp8: bool = False,
    global_scaling_factor: Tensor | None = None,
    input_global_scaling_factor: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    sf_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `r = residual + input * (gate + gate_bias)` and its scaled and shifted LayerNorm.

    The second result is `LayerNorm(r) * (1 + scale + scale_bias) + shift + shift_bias`. `scale` and
    `shift` take the same shapes as `gate`. The other arguments are those of
    `fused_dit_gate_residual_layernorm_gamma_beta`.
    """
    operator = "fused_dit_gate_residual_layernorm_scale_shift"
    if 2 in (getattr(gate, "ndim", 2), getattr(scale, "ndim", 2), getattr(shift, "ndim", 2)):
        gate, scale, shift = _by_token(operator, input, gate=gate, scale=scale, shift=shift)
    return _dit(
        operator,
        (input, residual, gate, gate_bias, input_global_scaling_factor),
        (None, None, scale, scale_bias, shift, shift_bias),
        epsilon,
        residual_out,
        (use_nvfp4, use_mxfp8, global_scaling_factor, norm_out, sf_out),
    )


def fused_dit_residual_layernorm_scale_shift(
    input: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    residual: Tensor | None = None,
    scale_bias: Tensor | None = None,
    shift_bias: Tensor | None = None,
    epsilon: float = 1e-6,
    use_nvfp4: bool = False,
    use_mxfp8: bool = False,
    global_scaling_factor: Tensor | None = None,
    input_global_scaling_factor: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    sf_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `r = residual + input` and its scaled and shifted LayerNorm.

    This is `fused_dit_gate_residual_layernorm_scale_shift` with no gate. Without a `residual`, `r`
    is a copy of `input`.
    """
    operator = "fused_dit_residual_layernorm_scale_shift"
    if 2 in (getattr(scale, "ndim", 2), getattr(shift, "ndim", 2)):
        scale, shift = _by_token(operator, input, scale=scale, shift=shift)
    return _dit(
        operator,
        (input, residual, None, None, input_global_scaling_factor),
        (None, None, scale, scale_bias, shift, shift_bias),
        epsilon,
        residual_out,
        (use_nvfp4, use_mxfp8, global_scaling_factor, norm_out, sf_out),
    )


def _dit(
    operator: str,
    terms: tuple[Any, ...],
    modulation: Tensors,
    eps: float,
    residual_out: Tensor | None,
    output: tuple[bool, bool, Tensor | None, Tensor | None, Tensor | None],
) -> tuple[Tensor, Tensor]:
    use_nvfp4, use_mxfp8, _, norm_out, _ = output
    try:
        if not (use_nvfp4 or use_mxfp8) and norm_out is None and residual_out is None:
            return norm_into_new(terms[0], terms + modulation, eps)
        q = _packed(terms[0], *output) if use_nvfp4 or use_mxfp8 else None
        scheme, y = (None, norm_out) if q is None else (q.scheme, q)
        r, norm = norm_into(
            terms[0], terms + modulation, eps, (scheme, None, None), True, residual_out, y
        )
    except ValueError as error:
        if str(error).endswith("in an earlier call on the GPU"):  # Another operator caused it.
            raise
        raise ValueError(_in_flashinfer_terms(operator, str(error))) from None
    return r, norm if q is None else q.data


def _by_token(operator: str, x: Tensor, **modulations: Tensor) -> list[Tensor]:
    """Views each `[B * S, H]` as `[B, S, H]`. Callers skip this for tensors of other ranks."""
    require_tensors(operator, input=x, **modulations)
    if x.ndim != 3:
        return list(modulations.values())
    batch, rows, _ = x.shape
    return [
        t.view(batch, rows, t.shape[1]) if t.ndim == 2 and t.shape[0] == batch * rows else t
        for t in modulations.values()
    ]


def _packed(
    x: Tensor,
    use_nvfp4: bool,
    use_mxfp8: bool,
    global_scale: Tensor | None,
    words: Tensor | None,
    scale: Tensor | None,
) -> Quantized:
    """Builds the quantized output, whose codes FlashInfer packs into int32 words."""
    if use_nvfp4 and use_mxfp8:
        raise ValueError("dit: Cannot use both use_nvfp4 and use_mxfp8")
    if use_nvfp4 and global_scale is None:
        raise ValueError("dit: quant_global_scale must be given with use_nvfp4, got None")
    require_tensor("dit", "x", x)
    scheme = NVFP4 if use_nvfp4 else MXFP8
    per_word = 4 * values_per_byte(scheme)
    if x.ndim == 0 or x.shape[-1] % per_word != 0:
        raise ValueError(
            f"dit: x shape must be a multiple of {per_word} in the last dimension to fill int32 "
            f"words, got {list(x.shape)}"
        )
    shape = (*x.shape[:-1], x.shape[-1] // per_word)
    if words is None:
        words = x.new_empty(shape, dtype=torch.int32)
    require_tensor("dit", "out", words)
    if words.dtype != torch.int32:
        raise ValueError(f"dit: out dtype must be int32, got {words.dtype}")
    if words.shape != shape:
        raise ValueError(f"dit: out shape must be {list(shape)}, got {list(words.shape)}")
    if scale is None:
        tiles = list(Quantized.empty(x.shape, scheme, "meta").scale.shape)
        raise ValueError(f"dit: out.scale must be a uint8 buffer of shape {tiles}, got None")
    require_tensor("dit", "out.scale", scale)
    return Quantized(words, scale, scheme, global_scale if use_nvfp4 else None)


_FLASHINFER_NAMES = {
    "x": "input",
    "weight": "gamma",
    "bias": "beta",
    "eps": "epsilon",
    "input_scale": "input_global_scaling_factor",
    "quant_global_scale": "global_scaling_factor",
    "out": "norm_out",
    "out.data": "norm_out",
    "out.scale": "sf_out",
}


def _in_flashinfer_terms(operator: str, message: str) -> str:
    """Rewrites an error with the operator and argument names that the caller used."""
    detail = message.partition(": ")[2]
    return f"{operator}: " + re.sub(r"[\w.]+", lambda m: _FLASHINFER_NAMES.get(m[0], m[0]), detail)
