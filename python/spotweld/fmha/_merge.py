"""Joining the attention over separate sets of keys."""

from torch import Tensor

from spotweld._core import dispatch, outputs

_merge = dispatch.define("merge_attention")


def merge_attention(
    out_a: Tensor,
    lse_a: Tensor,
    out_b: Tensor,
    lse_b: Tensor,
    *,
    out: tuple[Tensor | None, Tensor | None] | None = None,
) -> tuple[Tensor, Tensor]:
    """Joins the attention over two separate sets of keys, and returns `(result, lse)` for both.

    The parts come from calls with `return_lse=True`, such as one over a shared prefix and one over
    each request's own keys. Give `sinks` to only one of those calls.

    A part whose LSE is infinite is empty, and its output is ignored even if it is NaN. That
    includes +inf, which is FlashAttention-2's mark for a query without keys. Two empty parts give
    zeros and an LSE of -inf.

    Args:
        out_a, out_b: `[..., Dv]`, with one shape and dtype. The result is rounded to that dtype,
            so use float32 to accumulate many parts.
        lse_a, lse_b: Natural logs, as float32 `[...]`. Multiply a base-2 LSE by `ln(2)` first.
        out: A buffer for each result. Either may be None, or the same tensor of either part.
    """
    result, lse = outputs.pair("merge_attention", out, "(result, lse)")
    if result is None:
        result = outputs.empty_like("merge_attention", out_a, "out_a")
    if lse is None:
        lse = outputs.empty_like("merge_attention", lse_a, "lse_a")
    _merge((out_a, lse_a, out_b, lse_b, result, lse), (), out is not None)
    return result, lse
