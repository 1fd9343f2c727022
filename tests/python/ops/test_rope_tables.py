"""precompute_rope_embeddings, and both RoPE operators against the models' own code."""

import pytest
import torch

import spotweld
from helpers import HAS_GPU, assert_rounded_once, assert_same_bits, column_major
from spotweld import precompute_rope_embeddings, reference

CONTEXT = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, CONTEXT: 32768}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    CONTEXT: 8192,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 8.0},
    "llama3": LLAMA3,
    "llama4": LLAMA3 | {"factor": 16.0, "high_freq_factor": 1.0},
    "qwen": YARN,
    "ministral": YARN | {"max_position_embeddings": 131072, "llama_4_scaling_beta": 0.1},
    "partial": YARN | {"partial_rotary_factor": 0.5},
    "gpt-oss": YARN | {"factor": 32.0, CONTEXT: 4096, "truncate": False},
    "deepseek": YARN | {"factor": 40.0, "beta_fast": 16, "mscale": 1.0, "mscale_all_dim": 0.707},
    "given amplitude": YARN | {"attention_factor": 1.5},
}


@pytest.mark.parametrize("scaling", [None, *SCALINGS.values()], ids=["plain", *SCALINGS])
def test_tables_stay_exact_at_long_positions(scaling, default_device):
    tables = precompute_rope_embeddings(131072, 16, 5e5, scaling=scaling, device=default_device)
    exact = reference.precompute_rope_embeddings(131072, 16, 5e5, scaling=scaling)
    for table, expected in zip(tables, exact, strict=True):
        assert (table.dtype, table.device) == (torch.float32, default_device)
        assert_rounded_once(table.cpu(), expected, 1e-9)


@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
def test_tables_are_those_of_transformers(scaling):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    parameters = scaling | {"rope_theta": 5e5}
    config = LlamaConfig(head_dim=128, max_position_embeddings=131072, rope_parameters=parameters)
    theirs = LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(300)[None])
    ours = precompute_rope_embeddings(300, 128, scaling=config.rope_parameters, device="cpu")
    for table, doubled in zip(ours, theirs, strict=True):
        torch.testing.assert_close(table, doubled[0].chunk(2, -1)[0], rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(ours[1][1], theirs[1][0, 1].chunk(2)[0], rtol=1e-5, atol=0)


def test_the_default_device_is_the_gpu_if_there_is_one():
    assert precompute_rope_embeddings(2, 4)[0].device.type == ("cuda" if HAS_GPU else "cpu")


def test_tables_into_buffers_under_the_compiler_and_empty(default_device):
    expected = precompute_rope_embeddings(9, 12, scaling=YARN, device=default_device)
    buffer = column_major(torch.zeros(9, 6, device=default_device))
    result = precompute_rope_embeddings(9, 12, scaling=YARN, out=(None, buffer))
    assert result[1] is buffer
    assert_same_bits(result, expected)
    compiled = torch.compile(precompute_rope_embeddings, fullgraph=True)
    assert_same_bits(compiled(9, 12, scaling=YARN, device=default_device), expected)
    assert precompute_rope_embeddings(0, 12, device=default_device)[0].shape == (0, 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"head_dim": 7}, "head_dim must be even"),
        ({"seq_len": -1}, "seq_len must be at least 0"),
        ({"seq_len": 2**40}, r"seq_len must be at least 0 and below 2\^31"),
        ({"head_dim": 2**70}, r"head_dim must be at least 0 and below 2\^31"),
        ({"seq_len": 2.5}, "seq_len must be an integer"),
        ({"base": 0}, "base must be finite and above 1"),
        ({"base": "large"}, "base must be a number"),
        ({"out": (torch.ones(4, 8), None)}, r"cos shape must be \[4, 4\]"),
        ({"out": (torch.ones(4, 4).half(), None)}, "cos dtype must be float32"),
        (
            {"scaling": YARN | {"partial_rotary_factor": 0.4}},
            r"head_dim \* partial_rotary_factor must",
        ),
        ({"scaling": YARN | {"partial_rotary_factor": 2}}, "scaling partial_rotary_factor must be"),
        ({"scaling": "yarn"}, "scaling must be a dict"),
        ({"scaling": {"rope_type": "longrope"}}, "scaling rope_type must be one of"),
        (
            {"scaling": {"type": "yarn", "factor": 2}},
            f"scaling {CONTEXT} must be a number, got None",
        ),
        ({"scaling": YARN | {"mrope_section": 1}}, "scaling keys must be .*, got 'mrope_section'"),
        ({"scaling": YARN | {"factor": 0}}, "scaling factor must be finite and above 0"),
        ({"scaling": YARN | {"attention_factor": -2}}, "scaling attention_factor must be at least"),
        (
            {"base": 1e4, "scaling": YARN | {"rope_theta": 1e6}},
            "base must be the scaling's rope_theta",
        ),
        (
            {"scaling": LLAMA3 | {"high_freq_factor": 0.5}},
            "scaling high_freq_factor - low_freq_factor must be",
        ),
    ],
)
def test_errors_name_the_cause(arguments, message):
    with pytest.raises(ValueError, match=f"^precompute_rope_embeddings: {message}"):
        precompute_rope_embeddings(**{"seq_len": 4, "head_dim": 8, "device": "cpu"} | arguments)


@torch.no_grad()
def test_qwen3s_norm_and_rotation(default_device):
    from transformers import Qwen3Config
    from transformers.models.qwen3 import modeling_qwen3 as qwen3

    q, k = (torch.randn(2, heads, 9, 128, device=default_device) for heads in (4, 2))
    norms = [qwen3.Qwen3RMSNorm(128).to(default_device) for _ in "qk"]
    weights = [norm.weight.normal_() for norm in norms]
    positions = torch.randint(1000, (2, 9), device=default_device)
    cos, sin = qwen3.Qwen3RotaryEmbedding(Qwen3Config()).to(default_device)(q, positions)
    expected = qwen3.apply_rotary_pos_emb(norms[0](q), norms[1](k), cos, sin)
    ours = spotweld.qk_norm_rope(
        q.transpose(1, 2), k.transpose(1, 2), *weights, cos[..., :64], sin[..., :64]
    )
    torch.testing.assert_close(tuple(t.transpose(1, 2) for t in ours), expected)


@torch.no_grad()
def test_wans_norm_and_rotation(default_device, monkeypatch):
    from diffusers.models.transformers import transformer_wan as wan

    def attend(query, key, value, **_):
        seen.extend([query, key])
        return value

    seen = []
    monkeypatch.setattr(wan, "dispatch_attention_fn", attend)
    attention = wan.WanAttention(
        256, heads=2, dim_head=128, eps=1e-6, processor=wan.WanAttnProcessor()
    )
    attention.to(default_device)
    weights = [norm.weight.normal_() for norm in (attention.norm_q, attention.norm_k)]
    video = torch.zeros(1, 1, 2, 3, 5, device=default_device)
    cos, sin = wan.WanRotaryPosEmbed(128, (1, 1, 1), 32).to(default_device)(video)
    x = torch.randn(2, 30, 256, device=default_device)
    attention(x, rotary_emb=(cos, sin))

    q, k, v = attention.to_q(x), attention.to_k(x), attention.to_v(x)
    heads = [t.view(2, 30, 2, 128) for t in (q, k)]
    tables = cos[:, :, 0, ::2], sin[:, :, 0, ::2]
    torch.testing.assert_close(
        [*spotweld.qk_norm_rope(*heads, *weights, *tables, interleaved=True)], seen
    )
    computed = spotweld.compat.flashinfer.fused_qk_rmsnorm_rope(
        torch.cat([q, k, v], -1),
        *weights,
        **{"ppf": 2, "pph": 3, "ppw": 5, "head_dim": 128},
        **{"num_frame_channels": 44, "num_height_channels": 42, "num_width_channels": 42},
        **{"num_heads_q": 2, "num_heads_k": 2, "num_heads_v": 2},
    )
    torch.testing.assert_close([*computed[:2]], seen)
