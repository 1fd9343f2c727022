"""Puts Spotweld's operators into transformers and diffusers models."""

import logging
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from spotweld import _models
from spotweld._blocks.specs import AttentionSpec, DecoderSpec, DiTSpec, MLPSpec, RotarySpec
from spotweld._core.scheme import Scheme
from spotweld.integrations._conversion import weight_scheme
from spotweld.integrations._entries import Entry, Report
from spotweld.integrations._families import register_family
from spotweld.integrations._generate import install_loop
from spotweld.integrations._pickles import new_fused as new_fused  # Private, but pickles name it.
from spotweld.integrations._pipelines import denoisers_of, roots_of
from spotweld.integrations._plan import Plan, matches
from spotweld.integrations._report import UNSUPPORTED, report
from spotweld.integrations._sampler import Sampler

__all__ = [
    "AttentionSpec",
    "DecoderSpec",
    "Entry",
    "MLPSpec",
    "Report",
    "RotarySpec",
    "Sampler",
    "accelerate",
    "register_family",
    "report",
]

_Model = TypeVar("_Model")
_MAX_LOGGED_NAMES = 6
"""The most modules that a line of the log names."""


def accelerate(
    model: _Model,
    *,
    quant: Scheme | None = None,
    attention: str | None = None,
    skip: str | Iterable[str] = (),
) -> _Model:
    """Makes a model use the fused operators, in place, and returns it.

    The model is then for inference only. A second call may add `quant` or `attention`, but cannot
    change them. The "spotweld" logger gets a summary at INFO, and anything that costs speed at
    WARNING. If logging is not set up, both go to stderr.

    **Hooks and patches.** A module with a hook, an adapter or a wrapper around its `forward` is
    always called, with plain tensors, so the fusions that would skip it are dropped. A global
    module hook does this to every module. A module whose source code Spotweld does not recognize,
    or cannot find, keeps that code. Spotweld looks for hooks and patches on every call, but a patch
    that comes after `torch.compile` has traced the model needs `torch.compiler.reset()`. The Hub
    kernels that transformers loads by default, for norms, activations and RoPE, give way to
    Spotweld's. Any other Hub kernel counts as a wrapper.

    **Matmuls.** An unquantized linear uses Spotweld's matmul or PyTorch's, depending on the number
    of rows in its input. Under autocast, all use PyTorch's. On a CPU, `report` gives the numbers.
    On Hopper, a 16-bit layer uses Spotweld's for up to 256 rows, and for any number if a GELU or a
    residual add is fused into it. A layer with more than 1536 outputs also uses it from 4096
    rows. Above 16 rows, both sizes of the weight must be multiples of 8. A model
    that is compiled for a dynamic number of rows uses Spotweld's only where any number would.

    A language model's Q, K and V, and its gate and up projections, run as separate matmuls under
    `torch.compile` or in shared memory.

    **FP8 checkpoints.** Their `weight` and `weight_scale_inv` are used as they are, and
    `save_pretrained` writes them back unless you change a layer's input scheme. A layer with a
    static `activation_scale` quantizes its own input, so it is not fused with its neighbours.
    Without a GPU that has FP8, transformers dequantizes the checkpoint as it loads it.

    **Adapters on FP8 layers.** Unmerging an adapter restores the earlier bits from a copy in host
    memory. Merging and unmerging raise an error while the weight is sharded or offloaded.
    diffusers' layerwise casting leaves FP8 layers as they are.

    **Attention.** Spotweld's `attention` replaces PyTorch's where it is at least as fast. On a GPU,
    it needs a 16-bit model whose head size is a multiple of 8, up to 256. It then runs every call
    on Hopper, and only calls of one token on other GPUs. A CPU needs AVX2. If it has AVX-512 but
    no AMX, a bfloat16 prompt stays with PyTorch.

    The model's own attention runs for `output_attentions`, in training mode, and for a mask that
    `attention` cannot express. In a language model's prompt, that is any mask but a causal one with
    a window or padding on the left. Under `torch.compile` or graph capture it is any mask of a
    prompt, because the values cannot be read. In Wan it is any mask.

    An attention that you chose is kept. You choose one with an `attn_implementation` other than
    "sdpa", with `set_attention_backend`, with a value other than "native" in diffusers'
    `attention_backend` or `DIFFUSERS_ATTN_BACKEND`, by disabling one of PyTorch's fused kernels,
    with `activate_flash_attention_impl`, or by patching `F.scaled_dot_product_attention` or
    `dispatch_attention_fn`. Context parallelism and any other `TorchFunctionMode` count too.

    **Generation.** `generate` runs Spotweld's loop for greedy, sampled and speculative decoding. To
    install it, `accelerate` wraps the decoding methods of transformers' `GenerationMixin`. Models
    that are not accelerated pass through. The CUDA graph does the temperature, top-k, top-p, min-p,
    repetition penalty, minimum length and suppressed tokens as `sample` does, so top-p keeps tied
    logits together. With other logits processors, returned scores or logits, or drafts, the token
    is chosen after the graph. A row of logits that has a NaN raises `ValueError`.

    Each call compares the model with the one that its graph was captured from, and captures again
    if a weight has moved or a setting has changed. Threads may share a model. Do not change it
    while a call runs.

    The paged cache grows with the text, and keeps every token even under a sliding window. After a
    call it stays allocated if it is within 1/16 of the GPU's memory, or 256 MB on a CPU, until the
    model is moved or deleted. A cache that you pass or get back is transformers' `DynamicCache`,
    which receives a copy when the call ends.

    transformers' own loop runs for these, and `report` gives the reason:

    - Beam search, `synced_gpus`, `use_cache=False`, and caches other than a plain `DynamicCache`.
    - `output_attentions`, `output_hidden_states`, and other inputs that every step must get.
    - Hooks, wrappers, offloading, sharding, `torch.compile`, autocast and training mode.
    - Modules from outside PyTorch, transformers, Spotweld and PEFT's LoRA, and patched code.
    - An attention that you chose, or a model that Spotweld's does not suit, such as a float32 one
      on a GPU.
    - Dynamic RoPE, and a call that could pass the length at which LongRoPE changes.
    - A cache that already holds the whole prompt, or is continued with `prefill_chunk_size`.
    - A cache that Phi-3 would drop, because the prompt takes it past the original context.
    - Padding between tokens, in a text that could outgrow a sliding window.
    - An assistant with another tokenizer or device, or with images, and other kinds of drafts.

    **Timesteps.** Wan 2.2 5B has a timestep for each token. Spotweld embeds each distinct timestep
    once, which waits for the GPU once in a forward pass. Under `torch.compile` or graph capture, it
    embeds them all.

    Args:
        model: A transformers model of a [supported family](../model-families.md), or diffusers'
            Wan. It may also be one of their blocks, or a module or pipeline that holds such models.
        quant: Replaces the blocks' linear layers with `QuantizedLinear`s, and frees their plain
            weights. `FP8_GROUP` quantizes weights in blocks of 128 x 128 and inputs in groups of
            128 values. `FP8_ROW` quantizes weights by channel and inputs by token, except that the
            outputs of GPT-2's norms use groups, because of their outliers. Embeddings, modulation
            and `lm_head` keep their dtype.
        attention: "fp8" passes `precision="fp8"` to Spotweld's attention in each block's
            self-attention. That makes long sequences faster on Hopper, and less accurate.
        skip: The modules whose linear layers are not quantized. Each entry is one or more
            consecutive parts of a dotted name, with `*` as a wildcard: "down_proj", "layers.0" or
            "blocks.*.attn2". An entry that matches nothing is an error.

    Raises:
        ValueError: The model or the pipeline's denoiser is not supported, or a layer cannot be
            quantized as asked. The model is then unchanged.
    """
    scheme, patterns = weight_scheme(quant), _patterns(skip)
    if attention is not None and attention != "fp8":
        raise ValueError(f"accelerate: attention must be None or 'fp8', got {attention!r}")
    plan = Plan(scheme, attention, patterns)
    _require_supported(
        model, {name: plan.add(name, root) for name, root in roots_of(model).items()}
    )
    for pattern in patterns:
        if not any(matches(name, pattern) for name in plan.names):
            raise ValueError(f"accelerate: skip must name modules of the model, got {pattern!r}")
    plan.run()
    install_loop()
    _log(plan.summary(), report(model))
    return model


def _require_supported(model: object, has_blocks: dict[str, bool]) -> None:
    """A known text encoder is not enough, because a pipeline spends its time in the denoiser."""
    denoisers, got = denoisers_of(model), type(model).__name__
    if denoisers is None and not any(has_blocks.values()):
        supported = _models.describe(_models.SPECS)
        raise ValueError(f"accelerate: model must be or hold {supported}, got {got}")
    unknown = [
        type(roots_of(model)[name]).__name__ for name in denoisers or () if not has_blocks[name]
    ]
    if unknown or denoisers == []:
        supported = _models.describe(spec for spec in _models.SPECS if isinstance(spec, DiTSpec))
        raise ValueError(
            f"accelerate: model's denoiser must be {supported}, got "
            f"{unknown[0] if unknown else 'none'} in a {got}. To accelerate another of its "
            "components, pass that alone."
        )


def _log(summary: str, state: Report) -> None:
    if unsupported := [name for name, entry in state.items() if entry is UNSUPPORTED]:
        named, others = unsupported[:_MAX_LOGGED_NAMES], unsupported[_MAX_LOGGED_NAMES:]
        more = f" and {len(others)} more" if others else ""
        summary += f"; left alone: {', '.join(named)}{more}"
    lines = [(logging.INFO, summary)]
    lines += [(logging.WARNING, f"accelerate: {warning}") for warning in state.warnings()]
    logger = logging.getLogger("spotweld")
    for level, line in lines:
        if logger.hasHandlers() or logger.level != logging.NOTSET:
            logger.log(level, line)
        else:
            print(f"spotweld.{line}", file=sys.stderr)


def _patterns(skip: Any) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ValueError(f"accelerate: skip must hold names, got {type(pattern).__name__}")
    return patterns
