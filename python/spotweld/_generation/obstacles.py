"""The reasons for which a model, or one call, must run on transformers' loop."""

import inspect
from collections.abc import Iterator
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from transformers import cache_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from spotweld import _backends
from spotweld._blocks.decoder.tables import RotaryEmbedding
from spotweld._blocks.sdpa import is_sdpa_chosen
from spotweld._core.dispatch import is_capturing, is_distributed
from spotweld._generation.parts import Parts
from spotweld._generation.prompt import Prompt
from spotweld._patching.known import defining_module, unknown_code
from spotweld._patching.modules import has_foreign_hooks, has_hub_kernels

_STATELESS = ("spotweld.", "torch.", "transformers.", "kernels.", "peft.tuners.lora.")
"""The packages whose modules do the same in every step, so that a graph may replay them."""
_LOOP_METHODS = (
    "_prefill",
    "_update_model_kwargs_for_generation",
    "prepare_inputs_for_generation",
)
_USUAL_LOOP = ("transformers.generation.", "transformers.utils.")
_MASK_FUNCTIONS = ("create_causal_mask", "create_sliding_window_causal_mask")
_COMPILED_CALL = attrgetter("_compiled_call_impl")
_OTHER_DRAFTS = ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type", "use_mtp")
_SHORT_CONTEXT = "original_max_position_embeddings"
_CACHE_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def model_obstacles(parts: Parts) -> Iterator[str]:
    yield from _code_obstacles(parts)
    model, weight = parts.model, parts.embeddings
    if model.config.is_encoder_decoder or model.get_decoder() is not parts.decoder:
        yield "the fused blocks are not those of a decoder-only model"
    if not {"position_ids", "logits_to_keep"} <= _parameters(type(model).forward):
        yield "the model does not take position_ids and logits_to_keep"
    yield from _attention_obstacles(parts)
    for rope in parts.ropes:
        is_fused = any(isinstance(module, RotaryEmbedding) for module in parts.decoder.children())
        if "dynamic" in (kind := rope["rope_type"]) or (kind == "longrope" and not is_fused):
            yield f"its {kind} rotary embedding waits for the GPU in each step"
    if not parts.is_attention_faster(is_decoding=True):
        dtype, size = str(weight.dtype).removeprefix("torch."), parts.attentions[0].head_dim
        yield f"Spotweld's attention is not tuned for {dtype} heads of {size} on {weight.device}"
    elif torch.is_autocast_enabled(weight.device.type):
        yield "autocast is on"


def _code_obstacles(parts: Parts) -> Iterator[str]:
    """Code that a replay would skip."""
    model, modules = parts.model, (*parts.path, *parts.modules)
    for module in chain(filter(has_foreign_hooks, modules), filter(_COMPILED_CALL, modules)):
        yield f"{_name(model, module)} has a hook or a wrapper, which must see every step"
    for module in filter(attrgetter("training"), modules):
        if module is model or (type(module) is nn.Dropout and module.p > 0):
            yield f"{_name(model, module)} is in training mode"
    stateless = (*_STATELESS, parts.modeling)
    for kind in dict.fromkeys(map(type, modules)):
        forwards = filter(None, (vars(base).get("forward") for base in kind.__mro__))
        if not all(_is_from(forward, stateless) for forward in forwards):
            yield f"{kind.__name__} has code that Spotweld does not know"
    for name in _LOOP_METHODS:  # PaliGemma's, for one, shift the positions.
        method = getattr(model, name)
        if not _is_from(getattr(method, "__func__", method), (*_USUAL_LOOP, parts.modeling)):
            yield f"the model has its own {name}"


def _attention_obstacles(parts: Parts) -> Iterator[str]:
    config, attentions = parts.decoder.config, parts.attentions
    if [attention.layer_idx for attention in attentions] != list(range(config.num_hidden_layers)):
        yield "some layers have no fused attention of their own"
    name = config._attn_implementation
    if name not in ("sdpa", _backends.NAME) and not attentions[0].is_eager_by_default():
        yield f"you chose the {name} attention"
    if attentions[0].fusion_status()[0] != "fused" or _has_other_masks(parts):
        yield "other code has replaced its attention function or its masks"
    if name == "sdpa" and is_sdpa_chosen():
        yield "sdpa_kernel, a patch or a function mode chose PyTorch's attention"
    if not getattr(config, "is_causal", True) or not all(a.is_causal for a in attentions):
        yield "the attention is not causal"
    if getattr(config, "add_cross_attention", False):
        yield "the model has cross-attention"
    yield from filter(None, map(unknown_code, set(map(type, attentions))))
    for attention in attentions:
        needs_stock = attention._spec.needs_stock
        if has_hub_kernels(attention) or (needs_stock and needs_stock(attention, None, {})):
            yield f"{_name(parts.model, attention)} runs its original code"
        if attention.training and attention._spec.dropout(attention) > 0:
            yield f"{_name(parts.model, attention)} is in training mode"
    if is_distributed(parts.embeddings):
        yield "the model is sharded"


def _has_other_masks(parts: Parts) -> bool:
    modeling = vars(parts.attentions[0]._modeling)
    functions = [modeling[name] for name in _MASK_FUNCTIONS if name in modeling]
    functions.append(ALL_MASK_ATTENTION_FUNCTIONS[parts.decoder.config._attn_implementation])
    return not all(_is_from(function, ("transformers.", "spotweld.")) for function in functions)


def call_obstacles(parts: Parts, prompt: Prompt, new_tokens: int) -> Iterator[str]:
    if prompt.config.is_assistant:
        yield "it drafted for a model on transformers' loop"
    if torch._C._len_torch_dispatch_stack() or is_capturing(parts.embeddings):
        yield "a dispatch mode or a CUDA graph was recording it"
    # The language model never sees the inputs that only the model around it names, such as images.
    media = _parameters(type(parts.model).forward) - _parameters(type(parts.decoder).forward)
    for name in prompt.others:
        if name not in media:
            yield f"it passed {name}"
    yield from _cache_obstacles(parts, prompt)
    if prompt.keywords.get("position_ids") is None or len(prompt.ids) == 0:
        yield "it had no positions"
    if prompt.mask.dim() != 2 or len(prompt.mask) != len(prompt.ids):
        yield "its attention_mask did not have a row for each sequence"
    yield from _continuation_obstacles(prompt)
    yield from _length_obstacles(parts, prompt, new_tokens)


def draft_obstacles(parts: Parts, prompt: Prompt, assistant: Any) -> Iterator[str]:
    if len(prompt.ids) != 1:
        yield "it had drafts for a batch"
    for name in _OTHER_DRAFTS:
        if getattr(prompt.config, name, None) not in (None, False):
            yield f"it had {name}"
    if prompt.config.prompt_lookup_num_tokens is not None:
        return
    if assistant is None:
        yield "it had a kind of drafts that Spotweld does not know"
    if prompt.others or prompt.embeddings is not None:
        yield "its assistant needed more than tokens"
    if assistant.device != parts.device:
        yield "its assistant was on another device"
    layers = cache_utils.DynamicCache(config=assistant.config).layers
    is_decoder = not assistant.config.is_encoder_decoder and "Assistant" not in str(type(assistant))
    if not is_decoder or not set(map(type, layers)) <= set(_CACHE_LAYERS):
        yield "its assistant was not a plain decoder"


def _cache_obstacles(parts: Parts, prompt: Prompt) -> Iterator[str]:
    cache = prompt.cache
    if cache is None or not prompt.config.use_cache:
        yield "it had use_cache=False"
    if type(cache) is not cache_utils.DynamicCache or cache.offloading:
        yield f"it used {'an offloaded ' if cache.offloading else 'a '}{type(cache).__name__}"
    for index, layer in enumerate(cache.layers):
        if type(layer) not in _CACHE_LAYERS:
            yield f"its cache had a {type(layer).__name__}"
        if getattr(layer, "sliding_window", None) not in (None, parts.windows.get(index)):
            yield "its cache had another window than the attention"


def _continuation_obstacles(prompt: Prompt) -> Iterator[str]:
    """The calls after whose prefill transformers' cache would not hold each token exactly once."""
    cached, total = prompt.cache.get_seq_length(), prompt.mask.shape[1]
    is_whole_text = total == prompt.length
    is_new_tokens = total == cached + prompt.length and prompt.embeddings is None
    if not (is_whole_text or is_new_tokens):
        yield "its attention_mask did not cover the cache and the prompt"
    if cached >= total:
        yield "its cache already held the whole prompt"
    if cached and prompt.config.prefill_chunk_size is not None:
        yield "it continued a cache in chunks"


def _length_obstacles(parts: Parts, prompt: Prompt, new_tokens: int) -> Iterator[str]:
    windows = [window for window in parts.windows.values() if window is not None]
    if windows and prompt.mask.shape[1] + new_tokens > min(windows) and prompt.has_gaps:
        yield "it had padding between tokens, which a sliding window counts"
    first = int(prompt.last_positions.max()) + 1
    last = first + new_tokens - 1
    for rope in parts.ropes:  # Phi-3 drops its cache there.
        if rope["rope_type"] == "longrope" and first <= (end := rope[_SHORT_CONTEXT]) < last:
            yield f"it could pass {end} tokens, where LongRoPE changes its frequencies"
    short = getattr(parts.decoder.config, _SHORT_CONTEXT, None)
    if short and 0 < prompt.cache.get_seq_length() <= short < prompt.ids.shape[1]:
        yield f"its prompt passed {short} tokens, where the model may drop the cache that it got"
    if not parts.ropes and last > getattr(parts.decoder.config, "max_position_embeddings", last):
        yield "it could pass the model's last position"


def _name(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, other in model.named_modules() if other is module) or "the model"


def _is_from(function: Any, packages: tuple[str, ...]) -> bool:
    return all(
        defining_module(f).startswith(packages) for f in (function, inspect.unwrap(function))
    )


@cache
def _parameters(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
