"""The samplers, filters and speculative sampling, which follow the rules of `spotweld.sample`.

The samplers return int32 ids, or ids in the dtype of `indices`. With `indices`, output `j` is drawn
from row `indices[j]` with that row's filters, while seeds and offsets belong to the outputs. An
index outside the rows is an error. The functions differ from FlashInfer's in these ways:

- The same seed draws different tokens, and `offset` need only advance by 1 for each call.
- A `seed` without an `offset`, or the reverse, raises `ValueError`.
- With a seed for each row, rows that have equal seeds and offsets draw alike. Give each request its
  own seed, or give one seed for the whole batch.
- A `top_k` of 0 or less keeps every token, and probabilities need not sum to 1.
- A row with a NaN or with no token to draw raises `ValueError` (on a GPU, see `spotweld.check`).
  With `return_valid=True` it gets id 0 and `valid=False` instead.
- `deterministic`, `is_deterministic` and `top_k_max` have no effect. Results are always
  deterministic.
"""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from spotweld._core import dispatch
from spotweld.sampling._options import integer, key_arguments, real

__all__ = [
    "chain_speculative_sampling",
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "softmax",
    "top_k_mask_logits",
    "top_k_renorm_prob",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_prob",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]

_Integer = int | Tensor
_Real = float | Tensor
_Samples = Tensor | tuple[Tensor, Tensor]

_INTEGERS = (torch.int64, torch.int32)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)

_native = dispatch.define("flashinfer_sampling")
_native_filter = dispatch.define("flashinfer_filter")
_native_chain = dispatch.define("chain_speculative_sampling")


def _shared(value: _Integer | None) -> _Integer | None:
    """Makes a seed or offset of length one a scalar, as FlashInfer applies it to every row."""
    return value.view(()) if isinstance(value, Tensor) and value.shape == (1,) else value


def _key(
    operator: str,
    x: Tensor,
    seed: _Integer | None,
    offset: _Integer | None,
    generator: Generator | None,
) -> tuple[dispatch.Tensors, dispatch.Scalars]:
    """As in FlashInfer, a seed and an offset replace the generator."""
    generator = generator if seed is None else None
    return key_arguments(operator, x, _shared(seed), _shared(offset), generator)


def _cast(option: _Real, taken: tuple[torch.dtype, ...]) -> _Real:
    """Casts a filter's tensor to a dtype in `taken`, since FlashInfer accepts any real dtype."""
    if not isinstance(option, Tensor) or option.dtype in taken or option.is_complex():
        return option
    return option.to(taken[0])


@dataclass
class _Call:
    """The arguments that all the samplers have."""

    operator: str
    input: Tensor
    indices: Tensor | None
    generator: Generator | None
    check_nan: bool
    seed: _Integer | None
    offset: _Integer | None

    def draw(
        self,
        return_valid: bool,
        top_k: _Integer = 0,
        top_p: _Real = 1.0,
        min_p: _Real = 0.0,
        order: str = "top_k_first",
    ) -> _Samples:
        operator, indices = self.operator, self.indices
        name = "probs" if operator.endswith("probs") else "logits"
        x = dispatch.require_tensor(operator, name, self.input)
        if order not in ("top_k_first", "joint"):
            expected = "'top_k_first' or 'joint'"
            raise ValueError(f"{operator}: filter_apply_order must be {expected}, got {order!r}")
        if self.check_nan and x.isnan().any():
            raise ValueError(f"{operator}: {name} must be free of NaN, got one")

        if indices is None:
            ids = x.new_empty(x.shape[:1], dtype=torch.int32)
        else:
            ids = torch.empty_like(dispatch.require_tensor(operator, "indices", indices))
        valid = torch.empty_like(ids, dtype=torch.bool) if return_valid else None
        options = (
            integer(operator, "top_k", _cast(top_k, _INTEGERS)),
            real(operator, "top_p", _cast(top_p, _FLOATS)),
            real(operator, "min_p", _cast(min_p, _FLOATS)),
        )
        tensors, numbers = [tensor for tensor, _ in options], [number for _, number in options]
        key_tensors, key_numbers = _key(operator, x, self.seed, self.offset, self.generator)
        scalars = (operator, *numbers, *key_numbers, order == "joint")
        _native((x, indices, *tensors, *key_tensors, ids, valid), scalars, False)
        return ids if valid is None else (ids, valid)


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: _Integer | None = None,
    offset: _Integer | None = None,
) -> _Samples:
    """Draws a token from each row of logits, with no filter."""
    call = _Call("sampling_from_logits", logits, indices, generator, check_nan, seed, offset)
    return call.draw(False)


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: _Integer,
    top_p: _Real,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: _Integer | None = None,
    offset: _Integer | None = None,
    top_k_max: int | None = None,
) -> _Samples:
    """Draws a token from each row of logits, after top-k and top-p.

    With `filter_apply_order="joint"`, `top_p` is a share of the whole row's probability, instead of
    the probability that `top_k` left.
    """
    operator = "top_k_top_p_sampling_from_logits"
    call = _Call(operator, logits, indices, generator, check_nan, seed, offset)
    return call.draw(False, top_k, top_p, order=filter_apply_order)


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: _Integer | None = None,
    offset: _Integer | None = None,
    return_valid: bool = False,
) -> _Samples:
    """Draws a token from each row of probabilities, with no filter."""
    call = _Call("sampling_from_probs", probs, indices, generator, check_nan, seed, offset)
    return call.draw(return_valid)


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: _Integer,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: _Integer | None = None,
    offset: _Integer | None = None,
    return_valid: bool = False,
) -> _Samples:
    """Draws a token from each row of probabilities, after top-k."""
    call = _Call("top_k_sampling_from_probs", probs, indices, generator, check_nan, seed, offset)
    return call.draw(return_valid, top_k=top_k)


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: _Real,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: _Integer | None = None,
    offset: _Integer | None = None,
    return_valid: bool = False,
) -> _Samples:
    """Draws a token from each row of probabilities, after top-p."""
    call = _Call("top_p_sampling_from_probs", probs, indices, generator, check_nan, seed, offset)
    return call.draw(return_valid, top_p=top_p)


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: _Real,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: _Integer | None = None,
    offset: _Integer | None = None,
    return_valid: bool = False,
) -> _Samples:
    """Draws a token from each row of probabilities, after min-p."""
    call = _Call("min_p_sampling_from_probs", probs, indices, generator, check_nan, seed, offset)
    return call.draw(return_valid, min_p=min_p)


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: _Integer,
    top_p: _Real,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: _Integer | None = None,
    offset: _Integer | None = None,
    return_valid: bool = False,
    top_k_max: int | None = None,
) -> _Samples:
    """Draws as `top_k_top_p_sampling_from_logits` does, from probabilities."""
    operator = "top_k_top_p_sampling_from_probs"
    call = _Call(operator, probs, indices, generator, check_nan, seed, offset)
    return call.draw(return_valid, top_k, top_p, order=filter_apply_order)


def _filter(
    operator: str,
    x: Tensor,
    dtype: torch.dtype | None,
    temperature: _Real = 1.0,
    top_k: _Integer = 0,
    top_p: _Real = 1.0,
) -> Tensor:
    """The result has `dtype`, or else the dtype of `x`."""
    name = "probs" if operator.endswith("probs") else "logits"
    out = dispatch.require_tensor(operator, name, x).new_empty(x.shape, dtype=dtype)
    temperatures, temperature = real(operator, "temperature", _cast(temperature, _FLOATS))
    top_ks, top_k = integer(operator, "top_k", _cast(top_k, _INTEGERS))
    top_ps, top_p = real(operator, "top_p", _cast(top_p, _FLOATS))
    scalars = (operator, temperature, top_k, top_p, 0.0)
    _native_filter((x, temperatures, top_ks, top_ps, None, out), scalars, False)
    return out


def softmax(
    logits: Tensor, temperature: _Real | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """Returns the float32 softmax of `logits / temperature`. Below 1e-5, a row is one-hot."""
    return _filter("softmax", logits, torch.float32, 1.0 if temperature is None else temperature)


def top_k_mask_logits(logits: Tensor, top_k: _Integer) -> Tensor:
    """Returns the logits with -inf for each token that top-k drops. Ties are kept."""
    return _filter("top_k_mask_logits", logits, None, top_k=top_k)


def top_k_renorm_probs(probs: Tensor, top_k: _Integer, is_deterministic: bool = False) -> Tensor:
    """Zeroes the probabilities that top-k drops, and scales the others to sum to 1."""
    return _filter("top_k_renorm_probs", probs, None, top_k=top_k)


def top_p_renorm_probs(probs: Tensor, top_p: _Real, is_deterministic: bool = False) -> Tensor:
    """Zeroes the probabilities that top-p drops, and scales the others to a float32 sum of 1."""
    return _filter("top_p_renorm_probs", probs, torch.float32, top_p=top_p)


top_k_renorm_prob = top_k_renorm_probs
top_p_renorm_prob = top_p_renorm_probs


def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    seed: _Integer | None = None,
    offset: _Integer | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs `spotweld.verify_draft` on probabilities, and returns three int32 tensors.

    They are the ids, the number of drafts that pass their own test even after a rejection, and the
    number of drafts kept. If a tensor is given for either count, the count is added to it in place.
    """
    operator = "chain_speculative_sampling"
    rows = dispatch.require_tensor(operator, "target_probs", target_probs).shape[:-1]
    ids, passed, kept = (
        target_probs.new_empty(shape, dtype=torch.int32) for shape in (rows, rows[:1], rows[:1])
    )
    for name, total in (
        ("maybe_output_accepted_token_num", maybe_output_accepted_token_num),
        ("maybe_output_emitted_draft_token_num", maybe_output_emitted_draft_token_num),
    ):
        if total is not None and dispatch.require_tensor(operator, name, total).shape != kept.shape:
            expected, actual = list(kept.shape), list(total.shape)
            raise ValueError(f"{operator}: {name} shape must be {expected}, got {actual}")
    key_tensors, key_numbers = _key(operator, target_probs, seed, offset, generator)
    tensors = (target_probs, *key_tensors, draft_token_ids, draft_probs, ids, kept, passed)
    _native_chain(tensors, key_numbers, False)
    if maybe_output_accepted_token_num is not None:
        passed = maybe_output_accepted_token_num.add_(passed)
    if maybe_output_emitted_draft_token_num is not None:
        kept = maybe_output_emitted_draft_token_num.add_(kept)
    return ids, passed, kept
