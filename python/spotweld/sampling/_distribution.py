"""The operators that return what `sample` draws from."""

import torch
from torch import Tensor

from spotweld._core import dispatch
from spotweld.sampling._options import option_arguments

_sampling_distribution = dispatch.define("sampling_distribution")
_process_logits = dispatch.define("process_logits")


def _float32_like(operator: str, logits: Tensor) -> Tensor:
    shape = dispatch.require_tensor(operator, "logits", logits).shape
    return logits.new_empty(shape, dtype=torch.float32)


def sampling_distribution(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    logit_bias: Tensor | None = None,
    token_mask: Tensor | None = None,
    token_counts: Tensor | None = None,
    prompt_mask: Tensor | None = None,
    repetition_penalty: float | Tensor = 1.0,
    presence_penalty: float | Tensor = 0.0,
    frequency_penalty: float | Tensor = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the probability with which `sample` would draw each token, as float32.

    It takes the options of `sample`, and raises the same errors. A greedy row has a 1 at its token.
    `out` has the shape of `logits`, and may also be float16 or bfloat16.
    """
    operator = "sampling_distribution"
    result = _float32_like(operator, logits) if out is None else out
    tensors, numbers = option_arguments(
        operator,
        (temperature, top_k, top_p, min_p),
        (logit_bias, token_mask, token_counts, prompt_mask),
        (repetition_penalty, presence_penalty, frequency_penalty),
    )
    _sampling_distribution((logits, *tensors, result), numbers, out is not None)
    return result


def process_logits(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    logit_bias: Tensor | None = None,
    token_mask: Tensor | None = None,
    token_counts: Tensor | None = None,
    prompt_mask: Tensor | None = None,
    repetition_penalty: float | Tensor = 1.0,
    presence_penalty: float | Tensor = 0.0,
    frequency_penalty: float | Tensor = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the logits whose softmax is `sampling_distribution`, as float32.

    They have the bias and the penalties, and are divided by the temperature. A token that a mask or
    a filter drops gets -inf. A greedy row keeps only its token's logit, and does not divide it.
    `out` has the shape of `logits`, and may also be float16 or bfloat16.
    """
    operator = "process_logits"
    result = _float32_like(operator, logits) if out is None else out
    tensors, numbers = option_arguments(
        operator,
        (temperature, top_k, top_p, min_p),
        (logit_bias, token_mask, token_counts, prompt_mask),
        (repetition_penalty, presence_penalty, frequency_penalty),
    )
    _process_logits((logits, *tensors, result), numbers, out is not None)
    return result
