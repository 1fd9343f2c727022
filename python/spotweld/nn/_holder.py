"""Keeps a module's quantized weight consistent through assignments, moves, copies and state dicts.

The parameter `weight` wraps the codes, and their scales are a buffer. So `parameters()` lists the
same names as before the layer was quantized, and a loop over the parameters never meets a scale.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from spotweld._core.dispatch import is_distributed, require_tensor
from spotweld._core.scales import fp8_scale_shape
from spotweld._core.scheme import Scheme
from spotweld._core.settings import BakedSettings
from spotweld.nn import _distributed, _stored
from spotweld.nn._codes import Codes, Wrapper, refuse_values
from spotweld.nn._libraries import install_guards
from spotweld.nn._stored import NAME, SCALE, STATIC_SCALE
from spotweld.nn._weight import QuantizedWeight, as_picklable
from spotweld.quant import Quantized


class WeightHolder(BakedSettings):
    """The base class of `QuantizedLinear`, which manages its tensors."""

    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    scheme: Scheme
    input_scheme: Scheme
    dtype: torch.dtype

    @property
    def quantized_weight(self) -> Quantized:
        """The weight's codes and scales as a `Quantized`, which shares their memory."""
        weight = self._parameters["weight"]
        if type(weight) is QuantizedWeight:
            if not is_compiling() and self._buffers[SCALE] is not weight.scale:
                self._require_scales_not_replaced(weight.scale)
            return Quantized._of_checked_parts(weight.codes, weight.scale, weight.scheme)
        return Quantized(
            _distributed.map_local(_codes_of, weight), self._buffers[SCALE], self.scheme
        )

    def _set_codes(self, codes: Any, scale: Tensor, origin: tuple[int, int] = (0, 0)) -> None:
        """Wraps codes and scales as the weight. `origin` is where this rank's shard starts."""
        weight: Any
        if is_distributed(codes):
            shards = _distributed.map_local(partial(Codes, origin=origin), codes)
            weight = Parameter(shards, requires_grad=False)
        elif codes.is_meta or scale.is_meta:
            weight = Codes(codes)
        else:
            weight = QuantizedWeight._from_quantized(
                Quantized(codes, scale, self.scheme), self.dtype
            )
        self._set_weight(weight, scale)

    def _set_weight(self, weight: Any, scale: Tensor) -> None:
        self._parameters["weight"], self._buffers[SCALE] = weight, scale
        self._own_scale_id = id(scale)
        if "nf" in vars(self):  # The layer was a transformers Conv1D.
            weight.was_transposed = True
        install_guards()

    def _require_scales_not_replaced(self, in_use: Tensor) -> None:
        """`register_buffer` and `functional_call` can replace the buffer, unseen by the weight.

        Replacing only the weight is fine, because a weight brings its own scales.
        """
        buffer = self._buffers[SCALE]
        if id(buffer) != self._own_scale_id and buffer.data_ptr() != in_use.data_ptr():
            raise ValueError(
                f"{NAME}: {SCALE} must be set by assignment or load_state_dict, got a new buffer"
            )

    @contextmanager
    def _plain_weight(self) -> Iterator[None]:
        """Exposes the codes as an ordinary parameter, for the methods of `nn.Module` to work on.

        Afterwards `weight` is the same object as before, unless they replaced the parameter.
        """
        old, q = self._parameters["weight"], self.quantized_weight
        with torch.inference_mode(q.data.is_inference()):
            plain = Parameter(q.data, requires_grad=False)
        self._parameters["weight"], self._buffers[SCALE] = plain, q.scale
        try:
            yield
        finally:
            codes = self._parameters["weight"]
            with torch.inference_mode(codes.is_inference()):
                origin = getattr(_distributed.local(old), "origin", (0, 0))
                self._set_codes(codes.detach(), self._buffers[SCALE], origin)
            if codes is plain and _update_in_place(old, self._parameters["weight"]):
                self._parameters["weight"] = old

    def _is_wrapped(self) -> bool:
        return isinstance(_distributed.local(self._parameters.get("weight")), Wrapper)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.register_parameter(name, value)
        elif name == SCALE and self._is_wrapped():
            scheme = _stored.with_dtype_of(require_tensor(NAME, name, value), self.scheme)
            weight = self._parameters["weight"]
            scale = _stored.scale(name, value, scheme, weight.shape)
            self._buffers[SCALE] = getattr(weight, "scale", scale)  # Undo `register_buffer`.
            with self._plain_weight():
                self.scheme, self._buffers[SCALE] = scheme, scale
        elif name in ("scheme", "dtype") and self._is_wrapped():
            with self._plain_weight():
                super().__setattr__(name, value)
        elif name == STATIC_SCALE and value is not None:
            self._buffers[name] = value.detach()
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in ("weight", SCALE):  # A parametrization deletes it, and would never be run.
            raise ValueError(f"{NAME}: {name} must stay in the layer, got a request to delete it")
        super().__delattr__(name)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Quantizes a new `weight`, unless it is quantized already."""
        if name != "weight" or not self._is_wrapped():
            return super().register_parameter(name, param)
        old = self._parameters[name]
        new: Any = require_tensor(NAME, name, param)
        if isinstance(_distributed.local(new), Codes):  # A parallel style or FSDP has sharded it.
            self._parameters[name] = new
            return None
        if not (type(new) is QuantizedWeight and new._is_whole() and new.shape == old.shape):
            if type(old) is not QuantizedWeight or is_distributed(new):
                refuse_values("an assignment")
            new = old._with_values(new)
        if new.scheme.block != self.scheme.block:
            self.input_scheme = _stored.default_input_scheme(new.scheme)
        self._set_weight(new, new.scale)
        self.scheme = new.scheme
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every move and cast comes through here. An empty tensor shows what `fn` would do."""
        device = self._parameters["weight"].device
        dtype = fn(torch.empty(0, dtype=self.dtype, device=device)).dtype
        if dtype.itemsize == 1 and "_diffusers_hook" in vars(self):
            return self  # Layerwise casting asks for FP8 storage, which the weight already has.
        if dtype.itemsize == 1:  # FP8 would destroy the bias. Float64 is harmless, and is allowed.
            _stored.require_float("dtype", dtype)

        def cast_only_the_bias(tensor: Tensor) -> Tensor:
            if any(tensor is t for t in (self._parameters["weight"], *self._buffers.values())):
                probe = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
                if probe.dtype != tensor.dtype:
                    return tensor.to(probe.device)
            return fn(tensor)

        with self._plain_weight():
            super()._apply(cast_only_the_bias, recurse)  # type: ignore[no-untyped-call]
            self.dtype = dtype
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        q = self.quantized_weight
        state[f"{prefix}weight"] = state[prefix + SCALE] = None  # Put these keys first.
        super()._save_to_state_dict(state, prefix, True)
        state[prefix + SCALE] = q.scale
        if not keep_vars:
            state[f"{prefix}weight"] = q.data
            for name in (*self._parameters, *self._buffers):
                if prefix + name in state:
                    state[prefix + name] = state[prefix + name].detach()
            setattr(state[f"{prefix}weight"], _stored.NEEDS_SCALES, True)
        # The shape of the scales can fit several block sizes, so the metadata records the block.
        getattr(state, "_metadata", {}).get(prefix[:-1], {})["block"] = self.scheme.block
        if not _stored.is_standard(self.scheme, self.input_scheme):
            state[f"{prefix}scheme"] = _stored.scheme_to_tensor(self.scheme)
            state[f"{prefix}input_scheme"] = _stored.scheme_to_tensor(self.input_scheme)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Loads without PyTorch's casts: codes must have their dtype, and no scale is rounded."""
        assign = metadata.get("assign_to_params_buffers", False)
        try:
            scheme, input_scheme = self._check_state(state, prefix, assign)
            if prefix + SCALE in state:
                _stored.require_block(prefix + SCALE, metadata.get("block", scheme.block), scheme)
        except ValueError as error:
            rest[-1].append(str(error))  # The messages that load_state_dict raises together.
            return
        with self._plain_weight():
            self._reallocate(scheme, state.get(prefix + STATIC_SCALE))
            self.scheme, self.input_scheme = scheme, input_scheme
            super()._load_from_state_dict(state, prefix, metadata, *rest)
        if assign:
            self._is_captured = False

    def _check_state(self, state: dict[str, Any], prefix: str, assign: bool) -> list[Scheme]:
        """Validates and reshapes the tensors in `state`. Returns the weight and input schemes."""
        scheme, input_scheme = (
            _stored.scheme_from_tensor(key, state.pop(key)) if key in state else getattr(self, name)
            for name in ("scheme", "input_scheme")
            for key in [prefix + name]
        )
        _stored.require_fp8(f"{prefix}scheme", scheme)
        weight_key, scale_key = f"{prefix}weight", prefix + SCALE
        shape = self._parameters["weight"].shape
        if isinstance(codes := state.get(weight_key), Tensor):
            codes = _stored.codes(weight_key, _distributed.map_local(_codes_of, codes), scheme)
            if codes.shape != shape:
                raise ValueError(
                    f"{NAME}: {weight_key} shape must be {list(shape)}, got {list(codes.shape)}"
                )
            state[weight_key] = codes
        scale_dtype = self.scheme.scale_dtype
        if isinstance(scale := state.get(scale_key), Tensor):
            if not is_distributed(self._buffers[SCALE]) and not assign:
                scale = _distributed.gathered(scale)
            scheme = _stored.with_dtype_of(scale, scheme)
            state[scale_key] = _stored.scale(scale_key, scale, scheme, shape)
            # A float32 buffer holds any scale exactly. It is kept, as CUDA graphs may read it.
            if assign or scale_dtype != torch.float32:
                scale_dtype = scheme.scale_dtype
        scheme = replace(scheme, scale_dtype=scale_dtype)
        if not assign:
            self._require_unchanged(NAME, f"{prefix}scheme", self.scheme, scheme)
            self._require_unchanged(NAME, f"{prefix}input_scheme", self.input_scheme, input_scheme)
            if prefix + STATIC_SCALE in state and self._buffers[STATIC_SCALE] is None:
                self._require_unchanged(NAME, prefix + STATIC_SCALE, None, "a tensor")
        return [scheme, input_scheme]

    def _reallocate(self, scheme: Scheme, static_scale: Tensor | None) -> None:
        """Replaces the tensors whose shape or dtype does not suit what is about to be loaded."""
        codes, scale = self._parameters["weight"], self._buffers[SCALE]
        if scheme.dtype != self.scheme.dtype:
            self._parameters["weight"] = Parameter(codes.view(scheme.dtype), requires_grad=False)
        if list(scale.shape) != (shape := fp8_scale_shape(codes.shape, scheme)):
            scale = torch.ones(shape, device=scale.device)
        self._buffers[SCALE] = scale.to(scheme.scale_dtype)
        if static_scale is not None and self._buffers[STATIC_SCALE] is None:
            self._buffers[STATIC_SCALE] = torch.ones((), dtype=torch.float32, device=codes.device)

    def __getstate__(self) -> dict[str, Any]:
        """A `QuantizedWeight` pickles its own scales. Otherwise FP8 scales are saved as bytes."""
        is_whole = type(self._parameters["weight"]) is QuantizedWeight
        scale = None if is_whole else as_picklable(self._buffers[SCALE])
        return super().__getstate__() | {"_buffers": self._buffers | {SCALE: scale}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        weight = self._parameters["weight"]
        if SCALE in self._parameters:  # Version 1 has plain parameters, with the codes as bytes.
            scale, static = self._parameters.pop(SCALE), self._parameters.pop(STATIC_SCALE, None)
            self._set_codes(
                weight.detach().view(self.scheme.dtype),
                scale.detach().view(self.scheme.scale_dtype),
            )
            self._buffers[STATIC_SCALE] = None if static is None else static.detach()
        elif type(weight) is QuantizedWeight:
            self._set_weight(weight, weight.scale)
        elif self._buffers[SCALE].itemsize == 1:
            self._buffers[SCALE] = self._buffers[SCALE].view(self.scheme.scale_dtype)
        install_guards()


def _update_in_place(old: Any, new: Any) -> bool:
    """Makes the object `old` hold the contents of `new`. Returns whether that was possible."""
    if is_distributed(old):
        return bool(old.device == new.device)  # Its codes were written in place.
    if type(old) is not type(new) or not torch._has_compatible_shallow_copy_type(old, new):
        return False
    old._become(new)
    return True


def _codes_of(tensor: Tensor) -> Tensor:
    return tensor.codes if isinstance(tensor, Wrapper) else tensor
