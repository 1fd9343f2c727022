"""dsa.Layer and its steps against transformers' Glm5NextTextAttention in float32."""

import pytest
import torch
from transformers.models.glm5_next import modeling_glm5_next as glm

from dsa_calls import BF16, glm_attention, layer_call, rows_of, slots_of
from helpers import DTYPES, short_name
from spotweld import dsa, reference

pytestmark = pytest.mark.models
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short_name)

FP32_ERROR = 2.0**-17
"""The deviation of a value of size 1 after the matmuls: sqrt(K) roundoffs, for K = 16384."""


def assert_rows_close(actual, expected, deviation):
    """As shares of each row's root mean square. A row of few keys that cancel has errors several
    times the usual, so an element is allowed eight deviations, and all together only one."""
    errors = (actual.float() - expected).abs() / expected.square().mean(-1, keepdim=True).sqrt()
    assert errors.max() <= 8 * deviation, f"in row {errors.amax(-1).argmax()}"
    assert errors.square().mean().sqrt() <= deviation


def as_sets(indices):
    """A row of flags for each token."""
    flags = torch.zeros(len(indices), len(indices) + 1, dtype=torch.bool, device=indices.device)
    return flags.scatter_(1, indices.long() + 1, True)[:, 1:]


def mask_of(x):
    """Of one sequence with no padding. From transformers 5.26 on, it counts the tokens so far."""
    if hasattr(glm, "create_compression_mask"):
        return torch.arange(len(x) + 1, device=x.device)[None]
    return torch.ones(1, len(x), dtype=torch.bool, device=x.device)


class Comparison:
    """Runs transformers on one sequence of a call that the layer has made."""

    def __init__(self, attention, layer, arguments, sequence=0):
        self.attention, self.layer = attention, layer
        self.rows = (arguments["seq_ids"] == sequence) & (arguments["positions"] >= 0)
        own = rows_of(arguments, self.rows)
        self.x, self.cache = own["x"].float(), own["cache"]
        self.tokens = own["block_table"], own["positions"], own["seq_ids"]
        # A 16-bit layer rounds five times on the way to a score, and six to its output, or eight
        # on a GPU. Each has a deviation of 0.21 of the dtype's epsilon.
        self.error = max(torch.finfo(own["x"].dtype).eps, FP32_ERROR)

        hooks = [
            attention.kv_a_layernorm.register_forward_hook(self.round_latents),
            attention.indexer.register_forward_hook(self.keep_selection, with_kwargs=True),
        ]
        self.mask = mask_of(self.x)
        self.expected = attention(self.x[None], self.mask)[0][0]
        for hook in hooks:
            hook.remove()
        self.scores = self.score()
        self.clear = self.clear_selections()

    def round_latents(self, module, inputs, latents):
        """Through E4M3. Where a sum's error leaves a choice of two codes, the cache's is taken."""
        table, positions, seq_ids = self.tokens
        slots = slots_of(table, self.cache.latents.shape[1], positions, seq_ids)
        stored = self.cache.latents.flatten(0, 1)[slots].view(torch.float8_e4m3fn).float()
        low, high = (
            ((latents + error) / self.layer.cache_scale).to(torch.float8_e4m3fn).float()
            for error in (-(2.0**-12), 2.0**-12)
        )
        assert ((low <= stored) & (stored <= high)).all()
        return stored[None] * self.layer.cache_scale

    def keep_selection(self, module, inputs, keywords, indices):
        self.q_latent, self.selection = keywords["q_resid"][0], indices[0]

    def score(self):
        """In float32, from transformers' own projections."""
        indexer, x = self.attention.indexer, self.x
        keys, pools = (torch.empty_like(part, dtype=torch.float32) for part in self.cache[1:])
        gate = x @ indexer.index_kpool_compress_gate.T
        weights = indexer.k_norm.weight, indexer.k_norm.bias, indexer.index_kpool_compress_ape
        dsa.index_write(indexer.wk(x), gate, *weights, keys, pools, *self.tokens)
        q = indexer.wq_b(self.q_latent).unflatten(1, (indexer.n_heads, -1))
        size = indexer.index_kpool
        return dsa.index_scores(q, indexer.weights_proj(x), pools, *self.tokens, pool_size=size)

    def clear_selections(self):
        """The tokens whose last chosen pool leads the next by more than rounding can change."""
        k = self.layer.top_k // len(self.layer.ape)
        ranked = self.scores.sort(descending=True).values
        size = ranked.nan_to_num(neginf=torch.nan).square().nanmean(-1).sqrt()
        if ranked.shape[1] <= k:
            return torch.ones_like(size, dtype=torch.bool)
        chooses = ranked[:, k] > -torch.inf
        clear = ~chooses | (ranked[:, k - 1] - ranked[:, k] > 4 * self.error * size)
        assert clear[chooses].sum() >= chooses.sum() * (0.9 if self.error == FP32_ERROR else 0.25)
        return clear

    def check_selections(self):
        options = {"pool_size": len(self.layer.ape), "tail": self.layer.tail}
        indices = dsa.select_tokens(self.scores, self.tokens[1], self.layer.top_k, **options)
        assert indices.shape == self.selection.shape
        assert torch.equal(as_sets(indices)[self.clear], as_sets(self.selection)[self.clear])

    def check_attention_given_the_selection(self):
        attention, layer = self.attention, self.layer
        q = attention.q_b_proj(self.q_latent).unflatten(1, (attention.num_heads, -1))
        q = dsa.head_linear(q.to(layer.key_up.dtype), layer.key_up)
        scales = {"scale": attention.scaling, "cache_scale": layer.cache_scale}
        u = dsa.sparse_attention(q, self.cache.latents, self.selection, *self.tokens, **scales)
        y = attention.o_proj(dsa.head_linear(u, layer.value_up).flatten(1).float())
        some = (self.selection >= 0).any(-1)
        assert_rows_close(y[some], self.expected[some], self.error)

    def check_block(self, y):
        # Where there is nothing to attend to, transformers takes the mean of all tokens.
        some = (self.selection >= 0).any(-1)
        assert_rows_close(
            y[self.rows][self.clear & some], self.expected[self.clear & some], self.error
        )
        assert not y[self.rows][~some].any()


def compare_each_step(attention, device, dtype, length, page_size=8, **options):
    """The last 16 tokens are drafts, which take the kernels of a decoding step."""
    attention = attention.to(device)
    layer = dsa.Layer.from_transformers(attention, **options).to(dtype)
    arguments = layer_call(layer, [length], page_size)
    y = torch.cat([layer(**rows_of(arguments, rows)) for rows in (slice(-16), slice(-16, None))])
    assert (y.shape, y.dtype) == (arguments["x"].shape, dtype)
    comparison = Comparison(attention, layer, arguments)
    comparison.check_selections()
    comparison.check_attention_given_the_selection()
    comparison.check_block(y)
    return comparison, y


@every_dtype
def test_selections_attention_and_the_block(dtype, device):
    compare_each_step(glm_attention(dtype=dtype), device, dtype, 131)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=short_name)
@pytest.mark.parametrize(
    "changes",
    [
        {"index_kpool": 1, "index_topk": 9},
        {"index_kpool": 3, "index_topk": 15, "heads": 1},
        {"index_kpool": 16, "index_topk": 32, "heads": 24},
        {"index_kpool_always_select_tail": False},
        {"rms_norm_eps": 0.3, "index_n_heads": 40},
        {"hidden_size": 51, "q_lora_rank": 37, "kv_lora_rank": 100, "index_head_dim": 20},
        {"qk_nope_head_dim": 7, "v_head_dim": 9, "kv_lora_rank": 1024, "heads": 3},
    ],
    ids=lambda changes: "-".join(f"{name}={value}" for name, value in changes.items()),
)
def test_other_configs(changes, dtype, default_device):
    attention = glm_attention(dtype=dtype, **changes)
    compare_each_step(attention, default_device, dtype, 90, page_size=48, cache_scale=0.037)


@pytest.mark.parametrize(
    ("device_name", "heads", "dtype"),
    [
        ("cpu", 2, torch.float32),
        *(pytest.param("cuda", 64, dtype, marks=pytest.mark.cuda) for dtype in DTYPES),
    ],
    ids=short_name,
)
def test_the_real_widths_past_the_real_top_k(device_name, heads, dtype):
    with torch.device(device_name):
        attention = glm_attention(heads, sizes={}, dtype=dtype)
    comparison, _ = compare_each_step(attention, device_name, dtype, 2110, page_size=64)
    assert (comparison.selection[-1] >= 0).sum() == 2050


def test_the_error_that_the_fp8_cache_adds(default_device):
    """A code is off by 2.7% in root mean square, both as a value and as a key."""
    attention = glm_attention(kv_lora_rank=512, qk_nope_head_dim=256, v_head_dim=256)
    comparison, y = compare_each_step(attention, default_device, torch.float32, 203)
    unrounded = attention(comparison.x[None], comparison.mask)[0][0]
    error = ((y - unrounded).norm() / unrounded.norm()).item()
    print(f"The FP8 cache moves the output by {error:.2%} of its norm")
    assert 0.02 < error < 0.05


@every_dtype
def test_a_mix_of_prompts_drafts_and_padding(dtype, default_device):
    attention = glm_attention(dtype=dtype).to(default_device)
    layer = dsa.Layer.from_transformers(attention).to(dtype)
    lengths = (150, 1, 97, 4, 70)
    arguments = layer_call(layer, lengths)
    y = torch.empty_like(arguments["x"])
    # The sequences advance at different rates, in calls of 1 to 130 tokens and a row of padding.
    rates = torch.tensor(lengths, device=default_device)[arguments["seq_ids"]]
    order = (arguments["positions"] / rates).argsort(stable=True)
    for rows in order.tensor_split([1, 4, 134, 149, 165, 166, 230, 310]):
        call = rows_of(arguments, torch.cat([rows[:1], rows]))
        call["x"][0], call["positions"][0] = torch.nan, -1
        padding, y[rows] = layer(**call).tensor_split([1])
        assert not padding.any()
    for sequence in range(len(lengths)):
        Comparison(attention, layer, arguments, sequence).check_block(y)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=short_name)
@pytest.mark.parametrize("extra", [1, 40])
def test_more_tokens_than_a_chunk(extra, dtype, default_device):
    """The first chunk ends within a pool."""
    attention = glm_attention(dtype=dtype, index_topk=160).to(default_device)
    layer = dsa.Layer.from_transformers(attention).to(dtype)
    arguments = layer_call(layer, (301, 350, 373 + extra))
    y = layer(**arguments)
    for sequence in range(3):
        Comparison(attention, layer, arguments, sequence).check_block(y)


def test_the_references_make_up_transformers_selection():
    attention = glm_attention()
    layer = dsa.Layer.from_transformers(attention)
    arguments = layer_call(layer, [131])
    layer(**arguments)
    comparison = Comparison(attention, layer, arguments)
    indexer, x, tokens = attention.indexer, comparison.x, comparison.tokens
    gate = x @ indexer.index_kpool_compress_gate.T
    weights = layer.key_norm_weight, layer.key_norm_bias, layer.ape
    blank = (torch.zeros_like(part) for part in comparison.cache[1:])
    pools = reference.index_write(indexer.wk(x), gate, *weights, *blank, *tokens)[1]
    q = indexer.wq_b(comparison.q_latent).unflatten(1, (32, -1))
    scores = reference.index_scores(q, indexer.weights_proj(x), pools, *tokens)
    indices = reference.select_tokens(scores, tokens[1], 32)
    assert torch.equal(as_sets(indices), as_sets(comparison.selection))
