"""Reads transformers' `Glm5NextTextAttention` into the arguments of a `Layer`."""

from typing import Any, NoReturn

import torch
from torch import Tensor

_OPERATOR = "dsa.Layer.from_transformers"
_MAX_LATENT_WIDTH = 1024
_MAX_POOL_SIZE = 64


def _refuse(field: str, wanted: str, got: object) -> NoReturn:
    raise ValueError(f"{_OPERATOR}: {field} must be {wanted}, got {got}")


def _check_config(config: Any, layer: int, ranks: int) -> None:
    heads, pool_size = config.num_attention_heads, config.index_kpool
    rules = {
        "qk_rope_head_dim": (config.qk_rope_head_dim == 0, "0"),
        "q_lora_rank": (config.q_lora_rank is not None, "a number"),
        "attention_bias": (not config.attention_bias, "False"),
        "num_key_value_heads": (config.num_key_value_heads == heads, f"that of the heads, {heads}"),
        "num_attention_heads": (heads % ranks == 0, f"a multiple of the {ranks} ranks"),
        "kv_lora_rank": (config.kv_lora_rank <= _MAX_LATENT_WIDTH, "at most 1024"),
        "index_kpool": (1 <= pool_size <= _MAX_POOL_SIZE, "from 1 to 64"),
        "index_topk": (
            config.index_topk > 0 and config.index_topk % max(pool_size, 1) == 0,
            f"a positive multiple of index_kpool, {pool_size}",
        ),
    }
    for field, (holds, wanted) in rules.items():
        if not holds:
            _refuse(f"config.{field}", wanted, getattr(config, field))
    if (kind := config.indexer_types[layer]) != "full":
        _refuse(f"config.indexer_types[{layer}]", "'full'", repr(kind))


def _matrix(attention: torch.nn.Module, name: str) -> Tensor:
    """Returns a projection's weight. A quantized or adapted layer is more than its weight."""
    layer = attention.get_submodule(name)
    if type(layer) is not torch.nn.Linear:
        _refuse(name, "an nn.Linear", type(layer).__name__)
    if layer.weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        _refuse(f"{name} dtype", "float32, float16 or bfloat16", layer.weight.dtype)
    return layer.weight


@torch.no_grad()
def arguments_of(attention: Any, rank: int, ranks: int) -> dict[str, Any]:
    """Returns the arguments of `Layer` for this rank's share of the heads. Tensors are copies."""
    if not any(kind.__name__ == "Glm5NextTextAttention" for kind in type(attention).__mro__):
        _refuse("attention", "transformers' Glm5NextTextAttention", type(attention).__name__)
    config, indexer = attention.config, attention.indexer
    _check_config(config, attention.layer_idx, ranks)
    dtype = _matrix(attention, "q_a_proj").dtype

    def whole(name: str) -> Tensor:
        return _matrix(attention, name).to(dtype)

    def share(name: str, dim: int = 0) -> Tensor:
        return whole(name).chunk(ranks, dim)[rank]

    def copied(tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    by_head = share("kv_b_proj").unflatten(0, (config.num_attention_heads // ranks, -1))
    key_up, value_up = by_head.split([config.qk_nope_head_dim, config.v_head_dim], 1)
    inputs = [whole(name) for name in ("q_a_proj", "kv_a_proj_with_mqa", "indexer.wk")]
    inputs += [indexer.index_kpool_compress_gate.to(dtype), whole("indexer.weights_proj")]
    return {
        "in_proj": torch.cat(inputs),
        "q_norm": copied(attention.q_a_layernorm.weight),
        "kv_norm": copied(attention.kv_a_layernorm.weight),
        "key_norm_weight": copied(indexer.k_norm.weight),
        "key_norm_bias": copied(indexer.k_norm.bias),
        "ape": copied(indexer.index_kpool_compress_ape),
        "q_proj": torch.cat([share("q_b_proj"), whole("indexer.wq_b")]),
        "key_up": copied(key_up.mT),
        "value_up": copied(value_up),
        "out_proj": copied(share("o_proj", 1)),
        "eps": config.rms_norm_eps,
        "key_eps": indexer.k_norm.eps,
        "top_k": config.index_topk,
        "tail": config.index_kpool_always_select_tail,
    }
