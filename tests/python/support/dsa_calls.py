"""Calls of the DSA block and its operators, and checks of their results.

Whatever a call must not read is NaN, or a page id far outside the cache.
"""

import torch
from torch.utils import _pytree as pytree

from arguments import clone
from caches import EXTRA_BYTES, blank_cache
from checks import fp32_summation_error
from helpers import FP32_ROUNDOFF, assert_equal, assert_rounded_once, assert_same_bits
from spotweld import dsa, reference

BF16 = torch.bfloat16
NO_PAGE = 2**30


def moved(tree, device):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def with_int64(arguments):
    names = {"block_table", "positions", "seq_ids", "indices"} & set(arguments)
    return arguments | {name: arguments[name].long() for name in names}


def rows_of(arguments, rows):
    """The call of some of the tokens."""
    by_token = {"key", "gate", "q", "weights", "scores", "indices", "x", "positions", "seq_ids"}
    return arguments | {name: arguments[name][rows] for name in by_token & set(arguments)}


def page_table(lengths, page_size):
    """A table of shuffled pages with a column to spare, and the pages of a cache with one too."""
    needed = (torch.tensor(lengths) + page_size - 1) // page_size
    pages = int(needed.sum()) + 1
    table = torch.full((len(lengths), int(needed.max()) + 1), NO_PAGE, dtype=torch.int32)
    table[torch.arange(table.shape[1]) < needed[:, None]] = torch.randperm(pages)[1:].int()
    return table, pages


def all_tokens(lengths):
    """Each sequence in turn, from its start."""
    positions = torch.cat([torch.arange(length) for length in lengths])
    seq_ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return {"positions": positions.int(), "seq_ids": seq_ids.int()}


def some_tokens(count, lengths):
    """The last of each sequence, and then any. From the fourth on, every fifth is padding."""
    seq_ids = torch.arange(count) % len(lengths)
    last = torch.tensor(lengths)[seq_ids] - 1
    positions = (torch.rand(count) * last).int()
    positions[: len(lengths)] = last[: len(lengths)]
    positions[3::5], seq_ids[3::5] = -3, NO_PAGE
    return {"positions": positions, "seq_ids": seq_ids.int()}


def slots_of(block_table, page_size, positions, seq_ids):
    return block_table[seq_ids, positions // page_size].long() * page_size + positions % page_size


def write_call(device, lengths=(9, 1, 14), width=128, pool_size=4, dtype=BF16, cache_dtype=None):
    page_size = 2 * pool_size
    table, pages = page_table(lengths, page_size)
    count, cache_dtype = sum(lengths), cache_dtype or dtype
    arguments = {
        "key": (torch.randn(count, width) + torch.randn(count, 1)).to(dtype),
        "gate": (2 * torch.randn(count, width)).to(dtype),
        "norm_weight": torch.randn(width),
        "norm_bias": torch.randn(width).to(dtype),
        "ape": torch.randn(pool_size, width),
        "keys": torch.full((pages, page_size, 2 * width), torch.nan, dtype=cache_dtype),
        "pools": torch.full((pages, 2, width), torch.nan, dtype=cache_dtype),
        "block_table": table,
    }
    return moved(arguments | all_tokens(lengths), device)


def check_index_write(arguments):
    """Runs it on a cache of NaN, with each sequence from its start."""
    before = clone(arguments)
    exact_keys, exact_pools = reference.index_write(**arguments)
    keys, pools = dsa.index_write(**arguments)
    for name, ours, exact in (("keys", keys, exact_keys), ("pools", pools, exact_pools)):
        assert_same_bits(ours[exact.isnan()], before[name][exact.isnan()])

    live = rows_of(arguments, arguments["positions"] >= 0)
    slots = slots_of(live["block_table"], keys.shape[1], live["positions"], live["seq_ids"])
    key, gate = keys.flatten(0, 1)[slots].chunk(2, -1)
    assert_same_bits(gate, live["gate"].to(keys.dtype))
    affine = {"weight": live["norm_weight"], "bias": live["norm_bias"], "eps": 1e-6}
    exact = exact_keys.flatten(0, 1)[slots].chunk(2, -1)[0]
    # The mean's roundings are relative to the values, and then come 16 more.
    x = live["key"].double()
    n = x.abs().mean(-1, keepdim=True) + (x - x.mean(-1, keepdim=True)).abs()
    n /= (x.var(-1, correction=0, keepdim=True) + affine["eps"]).sqrt()
    error = 16 * n * affine["weight"].abs() + 2 * affine["bias"].double().abs()
    assert_rounded_once(key, exact, FP32_ROUNDOFF * error)

    # Pools are of the keys as stored. An exponent is rounded twice, and each member adds roundings.
    ape, written = arguments["ape"], ~exact_pools.isnan()
    stored, gates = keys.double().chunk(2, -1)
    size = reference.pool_keys(torch.cat([stored.abs(), gates], -1), ape)
    logits = (gates.unflatten(1, (-1, len(ape))) + ape).abs().amax(2)
    error = FP32_ROUNDOFF * (6 * logits + 8 * len(ape)) * size
    assert_rounded_once(pools[written], reference.pool_keys(keys, ape)[written], error[written])


def prompts_call(device, tokens, dtype):
    """Writes a prompt of `tokens` and two short ones, or nothing at all if `tokens` is 0."""
    arguments = write_call(device, (tokens, 1, 14), dtype=dtype)
    return arguments if tokens else rows_of(arguments, slice(0))


def check_written_index(result, arguments):
    """`arguments` hold the caches as they were before the call that gave `result`."""
    again = clone(arguments)
    check_index_write(again)
    assert_same_bits(result, (again["keys"], again["pools"]))


def scores_call(
    device, tokens=5, lengths=(150, 3, 70), heads=32, width=128, pool_size=4, in_page=16, dtype=BF16
):
    table, pages = page_table(lengths, in_page * pool_size)
    pools = torch.full((pages, in_page, width), torch.nan, dtype=dtype)
    slots = slots_of(table, in_page, **all_tokens([length // pool_size for length in lengths]))
    pools.flatten(0, 1)[slots] = torch.randn(len(slots), width).to(dtype)
    arguments = {
        "q": torch.randn(tokens, heads, width).to(dtype),
        "weights": torch.randn(tokens, heads),
        "pools": pools,
        "block_table": table,
    }
    return moved(arguments | some_tokens(tokens, lengths), device) | {"pool_size": pool_size}


def check_scores(result, arguments):
    exact = reference.index_scores(**arguments)
    magnitudes = {name: arguments[name].abs() for name in ("q", "weights", "pools")}
    size = reference.index_scores(**arguments | magnitudes).abs()
    _, heads, width = arguments["q"].shape
    error = (fp32_summation_error(width) + fp32_summation_error(heads)) * size
    seen = exact != -torch.inf
    assert result.dtype == torch.float32
    assert_equal(result != -torch.inf, seen, "the pools that are seen")
    assert_rounded_once(result[seen], exact[seen], error[seen])


def select_call(device, tokens=5, pools=100, top_k=32, pool_size=4):
    arguments = {
        "scores": torch.randn(tokens, pools),
        "positions": some_tokens(tokens, [(pools + 1) * pool_size - 1])["positions"],
    }
    return moved(arguments, device) | {"top_k": top_k, "pool_size": pool_size}


def check_selection(result, arguments):
    assert_equal(result.cpu(), reference.select_tokens(**moved(arguments, "cpu")), "indices")


def attention_call(device, tokens=5, heads=8, width=512, keys=150, layout="plain", dtype=BF16):
    """Keys repeat, and a few anywhere in a list are negative or after their token."""
    lengths = (min(2 * keys + 9, 700), 37, 2)
    table, pages = page_table(lengths, 12)
    cache = blank_cache(width + EXTRA_BYTES[layout](width), "cpu", pages, 12)
    slots = slots_of(table, 12, **all_tokens(lengths))
    latents = torch.randn(len(slots), width) * 0.5 ** (torch.arange(width) // 128 % 3)
    cache_scale = 1.0 if layout == "tiled" else 0.037
    dsa.latent_write(latents, None, cache, slots, eps=0.0, scale=cache_scale)
    where = some_tokens(tokens, lengths)
    reach = where["positions"][:, None].abs() + 1
    # Heads range from a flat softmax to a peaked one.
    q = torch.randn(tokens, heads, width) * 2 ** (torch.rand(tokens, heads, 1) * 5 - 3)
    arguments = {
        "q": q.to(dtype),
        "cache": cache,
        "indices": ((torch.rand(tokens, keys) * 1.2 - 0.1) * reach).floor().int(),
        "block_table": table,
    }
    return moved(arguments | where, device) | {"scale": width**-0.5, "cache_scale": cache_scale}


def check_attention(result, arguments):
    arguments, on_gpu = moved(arguments, "cpu"), result.is_cuda
    q, cache, indices, table, positions, seq_ids, scale, cache_scale = arguments.values()
    exact = reference.sparse_attention(**arguments)
    every_slot = torch.arange(cache.shape[0] * cache.shape[1])
    decoded = reference.latent_gather(cache, every_slot, width=q.shape[-1], scale=cache_scale)
    error = torch.zeros_like(exact)
    for t, (query, y) in enumerate(zip(scale * q.double(), exact.abs(), strict=True)):
        listed = indices[t, (indices[t] >= 0) & (indices[t] <= positions[t])]
        if len(listed) == 0:
            continue
        listed, repeats = listed.unique(return_counts=True)
        latents = decoded[slots_of(table, cache.shape[1], listed, seq_ids[t])]
        weights = (query @ latents.T + repeats.double().log()).softmax(-1)
        sizes = latents.abs()
        # A weight that is off by a share moves the result by that share of latent - y.
        shares = fp32_summation_error(q.shape[-1]) * (query.abs() @ sizes.T)
        shares += fp32_summation_error(indices.shape[1])
        if on_gpu and q.dtype != torch.float32:
            # Weights and the parts' results are float16, whose smallest step is 2^-24.
            shares += 2.0**-11
            error[t] += 2.0**-11 * weights @ sizes
            error[t] += 2.0**-25 * (repeats.double() @ sizes + repeats.sum() * y + cache_scale)
        error[t] += (weights * shares) @ sizes + (weights * shares).sum(-1, keepdim=True) * y
    assert result.dtype == q.dtype
    assert_rounded_once(result.cpu(), exact, error)
    assert not result.cpu()[positions < 0].any()


def head_linear_call(device, tokens=5, heads=3, n=40, k=64, dtype=BF16):
    shapes = {"x": (tokens, heads, k), "weight": (heads, n, k)}
    return {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}


def check_head_linear(result, arguments):
    x, weight = arguments["x"], arguments["weight"]
    size = reference.head_linear(x.abs(), weight.abs())
    exact = reference.head_linear(x, weight)
    assert_rounded_once(result, exact, fp32_summation_error(x.shape[-1]) * size)


CALLS = {
    dsa.index_write: write_call,
    dsa.index_scores: scores_call,
    dsa.select_tokens: select_call,
    dsa.sparse_attention: attention_call,
    dsa.head_linear: head_linear_call,
}
"""For each operator, what makes its arguments on a device."""

SMALL = {
    "hidden_size": 64,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 24,
    "v_head_dim": 16,
    "index_head_dim": 16,
    "index_topk": 32,
}


@torch.no_grad()
def glm_attention(heads=4, sizes=SMALL, dtype=torch.float32, **changes):
    """In float32, with random weights that `dtype` holds exactly."""
    # Imported here because it takes seconds, and most users of this module do not need it.
    from transformers.models.glm5_next import modeling_glm5_next as glm

    fields = {"num_attention_heads": heads, "num_key_value_heads": heads, "index_kpool": 4}
    config = glm.Glm5NextTextConfig(**fields | sizes | changes)
    config._attn_implementation = "eager"
    attention = glm.Glm5NextTextAttention(config, 3).eval().requires_grad_(False)
    for name, weight in attention.named_parameters():
        spread = weight.shape[-1] ** -0.5 if weight.ndim == 2 and "ape" not in name else 0.3
        weight.copy_((torch.randn_like(weight) * spread + ("norm.weight" in name)).to(dtype))
    return attention


def layer_call(layer, lengths=(45, 2, 11), page_size=8):
    """Whole prompts, and a cache of NaN bytes."""
    table, pages = page_table(lengths, page_size)
    cache = layer.new_cache(pages, page_size)
    for part in cache:
        part.view(torch.uint8).fill_(0xFF)
    x = torch.randn(sum(lengths), layer.in_proj.shape[1]).to(layer.in_proj.dtype)
    arguments = {"x": x, "cache": cache, "block_table": table} | all_tokens(lengths)
    return moved(arguments, layer.in_proj.device)


def small_layer(device, dtype=BF16, **changes):
    return dsa.Layer.from_transformers(glm_attention(**changes)).to(device, dtype)


def decoding_call(layer, lengths):
    """The last token of each sequence, with those before it in the cache."""
    arguments = layer_call(layer, lengths)
    ends = torch.tensor(lengths, device=arguments["x"].device)[arguments["seq_ids"]] - 1
    layer(**rows_of(arguments, arguments["positions"] < ends))
    return rows_of(arguments, arguments["positions"] == ends)
