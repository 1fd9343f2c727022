"""A linear layer with an FP8 weight."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from spotweld._core import dispatch
from spotweld._core.dispatch import is_distributed
from spotweld._core.scales import fp8_scale_shape
from spotweld._core.scheme import FP8_BLOCK, FP8_TENSOR, PRESETS, Scheme
from spotweld._core.settings import note_capture
from spotweld.gemm import scaled_mm
from spotweld.nn import _distributed, _stored
from spotweld.nn._holder import WeightHolder
from spotweld.nn._stored import SCALE, STATIC_SCALE, require_float, require_fp8
from spotweld.nn._weight import QuantizedWeight
from spotweld.quant import Quantized, quantize


class QuantizedLinear(WeightHolder, torch.nn.Linear):
    """A linear layer with an FP8 weight, for inference. It does not take MXFP8 or NVFP4.

    Make one with `from_linear` or `from_quantized`. The constructor gives a layer of zeros for
    `load_state_dict` to fill, and also works on the meta device. The layer is an `nn.Linear`, so it
    works with LoRA and tensor parallelism. You can move, copy, pickle and compile it, and capture
    it in a CUDA graph.

    **Stored format.** The state dict has the names and layouts of DeepSeek-V3's and Qwen3-FP8's
    checkpoints. Its tensors are plain and contiguous, and every later release will load them.

    - `weight`: the codes, `[N, K]`. A weight in another dtype is refused. To load plain values,
      `copy_` them into `layer.weight`.
    - `weight_scale_inv`: the scales, which multiply. They are `[ceil(N / 128), ceil(K / 128)]` for
      `FP8_BLOCK`, `[N, 1]` for `FP8_ROW` and `[1, 1]` for `FP8_TENSOR`. `FP8_ROW` also loads `[N]`,
      and `FP8_TENSOR` also loads `[]` or `[1]`. The dtype is float32, bfloat16, float16 or
      float8_e8m0fnu.
    - `bias`, if there is one: `[N]`, as float32, float16 or bfloat16.
    - `activation_scale`, if there is one: one float32.
    - `scheme` and `input_scheme`: each `Scheme`'s fields as JSON, padded with spaces to 512 bytes
      of uint8. They are left out for the three schemes above with their default input scheme.

    A layer takes the schemes that it loads. If the state dict has none, the layer keeps its own,
    and scales of another shape are an error. Loading never rounds a scale: a layer with float32
    scales keeps that dtype, and any other layer takes the loaded dtype, as does every layer with
    `assign=True`. Once a CUDA graph has captured the layer, it is an error to load another scheme,
    another scale dtype or a new `activation_scale`: use `assign=True`, and capture again.

    Attributes:
        weight: The values, `[out_features, in_features]`, as a `QuantizedWeight`.
        weight_scale_inv: The weight's scales, as a buffer.
        bias: `[out_features]`, or None.
        scheme: The weight's scheme.
        input_scheme: The scheme to which a plain input is quantized. By default, its blocks are one
            row high and as wide as the weight's. You may assign another.
        activation_scale: None, or one static scale for the whole input, which then overrides
            `input_scheme`.
        dtype: The dtype of the weight's values, and of the output for a `Quantized` input. A cast
            such as `.half()` changes this and the bias, but never the codes or the scales.
    """

    __module__ = "spotweld.nn"

    bias: Parameter | None  # type: ignore[assignment]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: Scheme = FP8_BLOCK,
    ) -> None:
        torch.nn.Module.__init__(self)  # nn.Linear.__init__ would allocate a plain weight.
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            dispatch.require_integer("QuantizedLinear", name, size)
            if size < 0:
                raise ValueError(f"QuantizedLinear: {name} must be at least 0, got {size}")
        require_fp8("scheme", scheme)
        self.in_features = in_features
        self.out_features = out_features
        self.scheme = scheme
        self.input_scheme = _stored.default_input_scheme(scheme)
        self.dtype = torch.get_default_dtype() if dtype is None else dtype
        require_float("dtype", self.dtype)
        shape = (out_features, in_features)
        # It is first an ordinary parameter, so that `init_empty_weights` can move it to "meta".
        self.weight = _frozen(torch.zeros(shape, dtype=scheme.dtype, device=device))
        codes = self.weight.detach()
        self._set_codes(
            codes, codes.new_ones(fp8_scale_shape(shape, scheme), dtype=scheme.scale_dtype)
        )
        self.register_buffer(STATIC_SCALE, None)
        self.register_parameter(
            "bias", _frozen(torch.zeros(out_features, dtype=dtype, device=device)) if bias else None
        )

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, scheme: Scheme = FP8_BLOCK) -> Self:
        """Returns a quantized copy of `linear`, with its device and dtype.

        `scheme` is `FP8_BLOCK`, `FP8_ROW` (per channel), `FP8_TENSOR` or any other FP8 scheme. A
        layer that is already quantized is returned as it is. A sharded layer is refused: quantize
        first, and then shard.
        """
        if isinstance(linear, cls):
            return linear
        if not isinstance(linear, torch.nn.Linear):
            kind = type(linear).__name__
            raise ValueError(f"QuantizedLinear: linear must be an nn.Linear, got {kind}")
        require_fp8("scheme", scheme)
        if is_distributed(linear.weight):  # A copy would lack the hooks that reduce its output.
            raise ValueError(
                "QuantizedLinear: linear must not be sharded, got a DTensor weight. Quantize it "
                "first, and then apply the parallel style."
            )
        weight = linear.weight.detach()
        require_float("linear.weight dtype", weight.dtype)
        bias = None if linear.bias is None else linear.bias.detach().clone()
        return cls.from_quantized(quantize(weight, scheme), bias, dtype=weight.dtype)

    @classmethod
    def from_quantized(
        cls, weight: Quantized, bias: Tensor | None = None, *, dtype: torch.dtype | None = None
    ) -> Self:
        """Returns a layer that shares the memory of these tensors, if they are contiguous.

        Args:
            weight: `[out_features, in_features]`, such as
                `Quantized(weight, weight_scale_inv, FP8_BLOCK)` for a checkpoint's tensors.
            bias: `[out_features]`, as float32, float16 or bfloat16.
            dtype: The layer's dtype. Defaults to that of `bias`, or else to bfloat16.
        """
        if not isinstance(weight, Quantized):
            kind = type(weight).__name__
            raise ValueError(f"QuantizedLinear: weight must be a Quantized, got {kind}")
        scheme = weight.scheme
        require_fp8("weight.scheme", scheme)
        if weight.global_scale is not None:
            raise ValueError("QuantizedLinear: weight.global_scale must be None, got a tensor")
        codes = _stored.codes("weight.data", weight.data, scheme)
        scale = _stored.scale("weight.scale", weight.scale, scheme, codes.shape)
        if bias is not None:
            _stored.require_bias(bias, codes.shape[0])
        if dtype is None:
            dtype = torch.bfloat16 if bias is None else bias.dtype
        layer = cls(codes.shape[1], codes.shape[0], False, "meta", dtype, scheme=scheme)
        layer._set_codes(codes, scale)
        layer.bias = None if bias is None else _frozen(bias.contiguous())
        return layer

    @property
    def compute_dtype(self) -> torch.dtype:
        """The same as `dtype`. PEFT reads this attribute to choose an adapter's dtype."""
        return self.dtype

    def forward(  # type: ignore[override]
        self,
        x: Tensor | Quantized,
        *,
        activation: str | None = None,
        residual: Tensor | None = None,
        quant: Scheme | None = None,
        quant_scale: Tensor | None = None,
        quant_global_scale: Tensor | None = None,
        out: Tensor | Quantized | None = None,
    ) -> Tensor | Quantized:
        """Multiplies `x` by the weight. The keywords are those of `scaled_mm`.

        `x` is `[..., in_features]`. A plain tensor is quantized first, and the output has its
        dtype. A `Quantized` is used as it is, which saves a launch.
        """
        weight = self._parameters["weight"]
        # transformers' tensor parallelism puts a rank's shard in place of the weight for the call.
        is_shard = type(weight) is not QuantizedWeight and (
            is_distributed(weight) or weight.shape != (self.out_features, self.in_features)
        )
        if is_shard or is_distributed(x):
            others = (residual, quant, quant_scale, quant_global_scale, out)
            if any(option is not None for option in others):
                raise ValueError(
                    "QuantizedLinear: residual, quant and out must be None across ranks, got one"
                )
            return self._forward_across_ranks(x, activation)
        if isinstance(x, Quantized):
            require_float("dtype", self.dtype)
            a, dtype = x, self.dtype
        else:
            a, dtype = self._quantize(x), x.dtype
        if a.data.dim() > 0 and a.shape[-1] != self.in_features:
            raise ValueError(
                f"QuantizedLinear: x shape must be [..., {self.in_features}], got {list(a.shape)}"
            )
        note_capture(a.data, self)
        return scaled_mm(
            a,
            self.quantized_weight,
            self._parameters["bias"] if type(self) is QuantizedLinear else self.bias,
            activation=activation,
            residual=residual,
            quant=quant,
            quant_scale=quant_scale,
            quant_global_scale=quant_global_scale,
            out_dtype=dtype,
            out=out,
        )

    def _quantize(self, x: Tensor) -> Quantized:
        static = self._buffers[STATIC_SCALE]
        if static is None:
            return quantize(x, self.input_scheme)
        return quantize(x, FP8_TENSOR, scale=_distributed.gathered(static).float())

    def _forward_across_ranks(self, x: Any, activation: str | None) -> Tensor:
        name, weight, scheme = "QuantizedLinear", self.weight, self.scheme
        shard = _distributed.shard_shape(name, weight)
        shape = (self.out_features, self.in_features)
        _distributed.require_whole_blocks(name, shard, shape, scheme)
        if activation is not None and shard[1] != self.in_features:
            raise ValueError(
                f"{name}: activation must be None for a row-parallel layer, got {activation!r}"
            )

        def multiply(part: Tensor, local: Any, bias: Tensor | None) -> Tensor:
            if type(local) is QuantizedWeight:
                b = local._quantized()
            else:
                scale = _distributed.local_scale(self._buffers[SCALE], weight, shape, scheme)
                b = Quantized(getattr(local, "codes", local), scale, scheme)
            a = self._quantize(part)
            note_capture(part, self)
            return scaled_mm(a, b, bias, activation=activation, out_dtype=part.dtype)

        if is_distributed(x) or is_distributed(weight):
            return _distributed.linear(name, multiply, x, weight, self.bias)
        return multiply(x, weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scheme={PRESETS.get(self.scheme, self.scheme)}"
        )


def _frozen(tensor: Tensor) -> Parameter:
    return Parameter(tensor.detach(), requires_grad=False)
