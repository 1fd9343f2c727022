"""A linear layer with an FP8 weight. docs/scaled_mm.md gives its stored format."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from spotweld import _dispatch
from spotweld._dispatch import is_distributed
from spotweld._scales import fp8_scale_shape, require_scale
from spotweld._scheme import FP8_BLOCK, FP8_GROUP, PRESETS, Scheme, scheme_text
from spotweld.gemm import scaled_mm
from spotweld.nn import _distributed
from spotweld.quant import Quantized, quantize

_FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class QuantizedLinear(torch.nn.Linear):
    """A linear layer with an FP8 weight, for inference.

    Make one with `from_linear` or `from_quantized`. The constructor takes `nn.Linear`'s arguments
    and gives a layer of zeros, for `load_state_dict` to fill. It is an `nn.Linear`, so that LoRA
    adapters and tensor parallelism take it.

    Attributes:
        weight: The codes, `[out_features, in_features]`.
        weight_scale_inv: Their multipliers, `[blocks down, blocks across]`.
        bias: `[out_features]`, or None.
        scheme: The weight's. A state dict does not record it.
        input_scheme: What a plain input is quantized to: blocks one row high and as wide as the
            weight's. You may assign another.
        dtype: Of the output for a quantized input. A cast of the module changes this and the bias,
            and never the codes or the scales.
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
        torch.nn.Module.__init__(self)  # nn.Linear's would allocate a plain weight.
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            _dispatch.require_integer("QuantizedLinear", name, size)
            if size < 0:
                raise ValueError(f"QuantizedLinear: {name} must be at least 0, got {size}")
        _require_fp8("scheme", scheme)
        self.in_features = in_features
        self.out_features = out_features
        self.scheme = scheme
        self.input_scheme = replace(FP8_GROUP, block=(1, scheme.block[1]))
        self.dtype = torch.get_default_dtype() if dtype is None else dtype
        _require_float("dtype", self.dtype)
        shape = (out_features, in_features)
        self.weight = _frozen(torch.zeros(shape, dtype=scheme.dtype, device=device))
        self.weight_scale_inv = _frozen(
            torch.ones(fp8_scale_shape(shape, scheme), dtype=scheme.scale_dtype, device=device)
        )
        self.register_parameter(
            "bias", _frozen(torch.zeros(out_features, dtype=dtype, device=device)) if bias else None
        )

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, scheme: Scheme = FP8_BLOCK) -> Self:
        """A quantized copy of `linear`, with its device and dtype.

        `scheme` is `FP8_BLOCK`, `FP8_ROW` (per channel), `FP8_TENSOR`, or another FP8 one. A
        layer that is already quantized comes back as it is.
        """
        if isinstance(linear, cls):
            return linear
        if not isinstance(linear, torch.nn.Linear):
            kind = type(linear).__name__
            raise ValueError(f"QuantizedLinear: linear must be an nn.Linear, got {kind}")
        _require_fp8("scheme", scheme)
        if is_distributed(linear.weight):  # A copy would lack the hooks that reduce its output.
            raise ValueError(
                "QuantizedLinear: linear must not be sharded, got a DTensor weight. Quantize it "
                "first, and then apply the parallel style."
            )
        weight = linear.weight.detach()
        _require_float("linear.weight dtype", weight.dtype)
        bias = None if linear.bias is None else linear.bias.detach().clone()
        return cls.from_quantized(quantize(weight, scheme), bias, dtype=weight.dtype)

    @classmethod
    def from_quantized(
        cls, weight: Quantized, bias: Tensor | None = None, *, dtype: torch.dtype | None = None
    ) -> Self:
        """A layer that shares the memory of these tensors. Only a strided one is copied.

        Args:
            weight: `[out_features, in_features]`. For a checkpoint's tensors it is
                `Quantized(weight, weight_scale_inv, FP8_BLOCK)`, or the like with its scheme.
            bias: `[out_features]`, as float32, float16 or bfloat16.
            dtype: The layer's. None means that of `bias`, or else bfloat16.
        """
        if not isinstance(weight, Quantized):
            kind = type(weight).__name__
            raise ValueError(f"QuantizedLinear: weight must be a Quantized, got {kind}")
        scheme = weight.scheme
        _require_fp8("weight.scheme", scheme)
        if weight.global_scale is not None:
            raise ValueError("QuantizedLinear: weight.global_scale must be None, got a tensor")
        codes = _stored_codes("weight.data", weight.data, scheme)
        scale = _stored_scale("weight.scale", weight.scale, scheme, codes.shape)
        if bias is not None:
            _require_bias(bias, codes.shape[0])
        if dtype is None:
            dtype = torch.bfloat16 if bias is None else bias.dtype
        layer = cls(codes.shape[1], codes.shape[0], False, "meta", dtype, scheme=scheme)
        layer.weight, layer.weight_scale_inv = _frozen(codes), _frozen(scale)
        layer.bias = None if bias is None else _frozen(bias.contiguous())
        return layer

    @property
    def compute_dtype(self) -> torch.dtype:
        """`dtype`, by the name under which PEFT asks what an adapter's should be."""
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
        """`scaled_mm` of `x`, `[..., in_features]`, and the weight, with the same keywords.

        A plain `x` is quantized first, and the output has its dtype. So is a DTensor, on each
        rank. A sharded layer takes no keyword but `activation`, and a row-parallel one none.
        """
        weight = self.weight
        # transformers' tensor parallelism puts a rank's shard in place of the weight for the call.
        is_shard = type(weight) is not Parameter and (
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
            _require_float("dtype", self.dtype)
            a, dtype = x, self.dtype
        else:
            a, dtype = quantize(x, self.input_scheme), x.dtype
        if a.data.dim() > 0 and a.shape[-1] != self.in_features:
            raise ValueError(
                f"QuantizedLinear: x shape must be [..., {self.in_features}], got {list(a.shape)}"
            )
        return scaled_mm(
            a,
            Quantized(weight, self.weight_scale_inv, self.scheme),
            self.bias,
            activation=activation,
            residual=residual,
            quant=quant,
            quant_scale=quant_scale,
            quant_global_scale=quant_global_scale,
            out_dtype=dtype,
            out=out,
        )

    def _forward_across_ranks(self, x: Any, activation: str | None) -> Tensor:
        name, weight, scheme = "QuantizedLinear", self.weight, self.scheme
        shard = _distributed.shard_shape(name, weight)
        shape = (self.out_features, self.in_features)
        _distributed.require_whole_blocks(name, shard, shape, scheme)
        if activation is not None and shard[1] != self.in_features:
            raise ValueError(
                f"{name}: activation must be None for a row-parallel layer, got {activation!r}"
            )

        def multiply(part: Tensor, codes: Tensor, bias: Tensor | None) -> Tensor:
            a = quantize(part, self.input_scheme)
            scale = _distributed.local_scale(self.weight_scale_inv, weight, scheme)
            b = Quantized(codes, scale, scheme)
            return scaled_mm(a, b, bias, activation=activation, out_dtype=part.dtype)

        if is_distributed(x) or is_distributed(weight):
            return _distributed.linear(name, multiply, x, weight, self.bias)
        return multiply(x, weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scheme={PRESETS.get(self.scheme, self.scheme)}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every move and cast comes through here. An empty tensor shows what `fn` would do."""
        dtype = fn(torch.empty(0, dtype=self.dtype, device=self.weight.device)).dtype
        if dtype.itemsize == 1:  # It would ruin the bias, where float64 can be undone.
            _require_float("dtype", dtype)

        def without_casting_the_weight(tensor: Tensor) -> Tensor:
            if tensor is self.weight or tensor is self.weight_scale_inv:
                probe = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
                if probe.dtype != tensor.dtype:
                    return tensor.to(probe.device)
            return fn(tensor)

        super()._apply(without_casting_the_weight, recurse)  # type: ignore[no-untyped-call]
        self.dtype = dtype
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """PyTorch casts what it loads. Here codes need the right dtype, and scales keep theirs."""
        weight_key, scale_key = f"{prefix}weight", f"{prefix}weight_scale_inv"
        try:
            if isinstance(codes := state_dict.get(weight_key), Tensor):
                state_dict[weight_key] = _stored_codes(weight_key, codes, self.scheme)
            if isinstance(scale := state_dict.get(scale_key), Tensor):
                scheme = Quantized(self.weight, scale, self.scheme).scheme
                state_dict[scale_key] = _stored_scale(scale_key, scale, scheme, self.weight.shape)
                if scheme.scale_dtype != self.weight_scale_inv.dtype:
                    self.weight_scale_inv = _frozen(self.weight_scale_inv.to(scheme.scale_dtype))
                self.scheme = scheme
        except ValueError as error:
            rest[-1].append(str(error))  # The messages that load_state_dict raises together.
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def __getstate__(self) -> dict[str, Any]:
        """FP8 tensors go as bytes, because `pickle.loads` cannot read them."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        parts = {"weight": self.weight, "weight_scale_inv": self.weight_scale_inv}
        as_bytes = {name: t.view(torch.uint8) for name, t in parts.items() if t.itemsize == 1}
        return state | {"_parameters": self._parameters | as_bytes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.weight = _frozen(self.weight.view(self.scheme.dtype))
        if self.weight_scale_inv.itemsize == 1:
            self.weight_scale_inv = _frozen(self.weight_scale_inv.view(self.scheme.scale_dtype))


def _frozen(tensor: Tensor) -> Parameter:
    return Parameter(tensor.detach(), requires_grad=False)


def _stored_codes(name: str, codes: Tensor, scheme: Scheme) -> Tensor:
    if codes.dtype not in (scheme.dtype, torch.uint8, torch.int32):
        raise ValueError(f"QuantizedLinear: {name} dtype must be {scheme.dtype}, got {codes.dtype}")
    if codes.dim() != 2:
        raise ValueError(f"QuantizedLinear: {name} rank must be 2, got {codes.dim()}")
    return codes.detach().contiguous().view(scheme.dtype)


def _stored_scale(name: str, scale: Tensor, scheme: Scheme, of: Sequence[int]) -> Tensor:
    """A matrix, though checkpoints also hold a channel's scale as `[N]` and a tensor's as `[]`."""
    require_scale("QuantizedLinear", name, scale, scheme, of, scale.device)
    shape = fp8_scale_shape(of, scheme)
    flat = scheme.block[1] == 0 and scale.dim() < 2 and scale.numel() == shape[0]
    if not flat and list(scale.shape) != shape:
        raise ValueError(
            f"QuantizedLinear: {name} shape must be {shape} for blocks of {scheme.block} in a "
            f"weight of {list(of)}, got {list(scale.shape)}"
        )
    return scale.detach().reshape(shape).contiguous().view(scheme.scale_dtype)


def _require_fp8(name: str, scheme: Scheme) -> None:
    scheme_text("QuantizedLinear", name, scheme)
    if scheme._swizzled:
        raise ValueError(f"QuantizedLinear: {name} must be an FP8 one, got {PRESETS[scheme]}")


def _require_float(name: str, dtype: object) -> None:
    if dtype not in _FLOAT_DTYPES:
        raise ValueError(
            f"QuantizedLinear: {name} must be float32, float16 or bfloat16, got {dtype}"
        )


def _require_bias(bias: Tensor, rows: int) -> None:
    _require_float("bias dtype", _dispatch.require_tensor("QuantizedLinear", "bias", bias).dtype)
    if bias.shape != (rows,):
        raise ValueError(f"QuantizedLinear: bias shape must be [{rows}], got {list(bias.shape)}")
