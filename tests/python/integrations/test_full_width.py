"""A few blocks of the real models' widths, with random weights, against FP32.

`pytest -rP` shows the errors.
"""

import copy

import diffusers
import pytest
import torch

import spotweld
from helpers import HAS_WGMMA
from models import QUANTS, calls_by_block, error, fake_quantized, make_llm, make_tokens, make_wan

pytestmark = pytest.mark.usefixtures("_no_grad")
on_gpu = pytest.mark.cuda


def llm(width, heads, kv_heads, ffn_width):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    return {"hidden_size": width, "intermediate_size": ffn_width, **sizes}


def wan(heads, ffn_width, channels=16):
    sizes = {"num_attention_heads": heads, "attention_head_dim": 128, "ffn_dim": ffn_width}
    return {"in_channels": channels, "out_channels": channels, **sizes}


def in_bf16(model):
    """As `from_pretrained` leaves it. The FP32 model takes the rounded weights too."""
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    half = copy.deepcopy(model)
    for (name, parameter), exact in zip(half.named_parameters(), model.parameters(), strict=True):
        if not kept & set(name.split(".")):
            parameter.data = parameter.data.bfloat16()
            exact.copy_(parameter)
    return half


def check(errors):
    print(", ".join(f"{name} {value:.2%}" for name, value in errors.items()))
    assert errors["plain"] <= 1.1 * errors["stock"]


@on_gpu
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        pytest.param("Qwen3", llm(4096, 32, 8, 12288), id="Qwen3-8B"),
        pytest.param("Qwen2", llm(3584, 28, 4, 18944), id="Qwen2-7B"),
        pytest.param("Llama", llm(4096, 32, 8, 14336), id="Llama-3.1-8B"),
        pytest.param("Mistral", llm(5120, 32, 8, 14336), id="Mistral-Nemo"),
        pytest.param("GPT2", {"hidden_size": 1600, "num_attention_heads": 25}, id="GPT-2-XL"),
    ],
)
def test_logits_of_a_prefill_and_of_decoding(name, sizes):
    exact = make_llm(name, "cuda", max_position_embeddings=1024, **sizes)
    stock, tokens = in_bf16(exact), make_tokens(2, 516, "cuda")

    def logits(model):
        output = model(tokens[:, :512])
        cache = output.past_key_values
        steps = [model(tokens[:, [i]], past_key_values=cache).logits for i in range(512, 516)]
        return torch.cat([output.logits[:, -4:], *steps], 1)

    expected = logits(exact)
    errors = {"stock": error(logits(stock), expected)}
    for label, quant in QUANTS.items():
        model = spotweld.accelerate(copy.deepcopy(stock), quant=quant)
        with calls_by_block(model) as calls:
            errors[label] = error(logits(model), expected)
        for block in calls:
            assert block["add_rmsnorm"] + block["add_layernorm"] == 5
            assert block["scaled_mm"] + block["gated_scaled_mm"] == (0 if quant is None else 20)
        if quant is not None:
            emulated = fake_quantized(copy.deepcopy(stock), quant)
            assert errors[label] <= 1.1 * error(logits(emulated), expected)
    check(errors)


@pytest.mark.parametrize(
    ("sizes", "experts", "where"),
    [
        pytest.param(wan(1, 64), 2, "cpu", id="tiny"),
        pytest.param(wan(12, 8960), 1, "cuda", id="1.3B", marks=on_gpu),
        pytest.param(wan(24, 14336, 48), 1, "cuda", id="5B", marks=on_gpu),
        pytest.param(wan(40, 13824), 2, "cuda", id="A14B", marks=on_gpu),
    ],
)
def test_latents_of_a_pipeline(sizes, experts, where):
    exact = [make_wan(where, **sizes) for _ in range(experts)]
    stock = [in_bf16(model) for model in exact]
    side = 256 if where == "cuda" else 128  # With fewer latents, chance moves the errors by 10%.
    noise = torch.randn(1, sizes["in_channels"], 3, side // 8, side // 8, device=where)
    prompts = torch.randn(2, 1, 512 if where == "cuda" else 8, 32, device=where).bfloat16()

    def pipeline(models):
        scheduler = diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
        )
        second = {"transformer_2": models[1], "boundary_ratio": 0.875} if experts == 2 else {}
        per_token = sizes["in_channels"] == 48
        pipe = diffusers.WanPipeline(
            None, None, None, scheduler, models[0], expand_timesteps=per_token, **second
        )
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def latents(pipe):
        return pipe(
            prompt_embeds=prompts[0],
            negative_prompt_embeds=prompts[1],
            latents=noise,
            height=side,
            width=side,
            num_frames=9,
            num_inference_steps=4,
            output_type="latent",
        ).frames

    expected = latents(pipeline(exact))
    errors = {"stock": error(latents(pipeline(stock)), expected)}
    for label, quant in QUANTS.items():
        models = copy.deepcopy(stock)
        pipe = spotweld.accelerate(pipeline(models), quant=quant)
        with calls_by_block(torch.nn.ModuleList(models)) as calls:
            errors[label] = error(latents(pipe), expected)
        for block in calls:
            assert block["modulated_layernorm"] == 3 * block["qk_norm_rope"] > 0
            assert block["scaled_mm"] == (0 if quant is None else 10 * block["qk_norm_rope"])
            if where == "cuda":
                assert block["attention"] == 2 * HAS_WGMMA * block["qk_norm_rope"]
    check(errors)
    assert max(errors["group"], errors["row"]) < 0.05
