"""Writes the fixtures of test_stored_formats.py with the `spotweld` that it imports.

The files beside it came from commit bde7c04, the first release. Never write them again with a later
one: a new format gets a new file.
"""

import pickle
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
import transformers
from diffusers import WanTransformer3DModel

import spotweld
from spotweld import dsa, nn

HERE = Path(__file__).parent


def quantized_tensors():
    x = torch.randn(3, 160)
    names = ("FP8_TENSOR", "FP8_ROW", "FP8_GROUP", "FP8_BLOCK", "MXFP8", "NVFP4")
    tensors = {name: spotweld.quantize(x, getattr(spotweld, name)) for name in names}
    scale = 2688 / x.abs().max()
    tensors["NVFP4, scaled"] = spotweld.quantize(x[:, :47], spotweld.NVFP4, global_scale=scale)
    return {name: (q, spotweld.dequantize(q)) for name, q in tensors.items()}


def layers():
    """Each is a pickle, the arguments of a call, and its output."""
    x, norm = torch.randn(3, 40), nn.RMSNorm(40, eps=0.1)
    norm.weight.normal_()
    exponents = replace(spotweld.FP8_BLOCK, block=(8, 16), scale_dtype=torch.float8_e8m0fnu)
    own = nn.QuantizedLinear.from_linear(torch.nn.Linear(40, 12), exponents)
    own.input_scheme = replace(own.input_scheme, power_of_two=True)
    usual = nn.QuantizedLinear.from_linear(torch.nn.Linear(40, 12))
    calls = {"RMSNorm": (norm, x), "QuantizedLinear": (usual, x), "own schemes": (own, x)}

    stored = torch.load(HERE / "dsa_layer_v1.pt", weights_only=True)
    block = dsa.Layer(**stored["state_dict"], **stored["options"] | {"cache_scale": 0.25})
    cache, table = block.new_cache(*stored["cache"].latents.shape[:2]), stored["block_table"]
    positions = torch.arange(30)
    block(stored["x"][:29], cache, table, positions[:29], 0 * positions[:29])
    calls["dsa.Layer"] = (block, stored["x"][29:], cache, table[:1], positions[29:])
    return {name: (pickle.dumps(f), call, f(*call)) for name, (f, *call) in calls.items()}


def models():
    """Each is a model, the keywords of a call, and its output."""

    def llm(name, **sizes):
        sizes |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        tokens = {"vocab_size": 12, "bos_token_id": 1, "eos_token_id": 2}
        config = getattr(transformers, f"{name}Config")(**sizes, **tokens, initializer_range=0.2)
        return transformers.AutoModelForCausalLM.from_config(config), {
            "input_ids": torch.tensor([[3, 1, 7]])
        }

    def wan():
        sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "ffn_dim": 16, "text_dim": 4}
        sizes |= {"in_channels": 2, "out_channels": 2, "freq_dim": 4, "rope_max_seq_len": 4}
        return WanTransformer3DModel(num_layers=1, **sizes), {
            "hidden_states": torch.randn(1, 2, 2, 2, 4),
            "timestep": torch.tensor([500.0]),
            "encoder_hidden_states": torch.randn(1, 3, 4),
        }

    llama = {"head_dim": 8, "intermediate_size": 24, "num_key_value_heads": 1}
    cases = {
        "Llama": (llm("Llama", **llama), None),
        "Qwen3, FP8_ROW": (llm("Qwen3", **llama), spotweld.FP8_ROW),
        "GPT-2": (llm("GPT2", n_positions=4, n_inner=24), None),
        "GPT-2, FP8_ROW": (llm("GPT2", n_positions=4, n_inner=24), spotweld.FP8_ROW),
        "Wan, FP8_GROUP": (wan(), spotweld.FP8_GROUP),
    }
    return {
        name: (spotweld.accelerate(model.eval(), quant=quant), call, model(**call)[0])
        for name, ((model, call), quant) in cases.items()
    }


def latent_caches():
    """The inputs of a write, and for each size of entry its bytes and what they decode to."""
    tensors = {
        "kv": torch.randn(3, 128),
        "rope": torch.randn(3, 64),
        "slots": torch.tensor([3, 0, 1]),
    }
    for entry, scale in ((128, 0.5), (192, 0.5), (260, 1.0)):
        cache, slots = torch.zeros(2, 2, entry, dtype=torch.uint8), tensors["slots"]
        rope = None if entry == 128 else tensors["rope"]
        dsa.latent_write(tensors["kv"], None, cache, slots, eps=0.0, scale=scale, rope=rope)
        values = dsa.latent_gather(cache, slots, width=128, scale=scale, with_rope=entry > 128)
        tensors |= {f"cache {entry}": cache, f"values {entry}": values}
    return tensors


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        torch.save(quantized_tensors(), HERE / "schemes_v1.pt")
        torch.save(layers(), HERE / "layers_v1.pt")
        torch.save(models(), HERE / "models_v1.pt")
        safetensors.torch.save_file(latent_caches(), HERE / "latent_caches_v1.safetensors")
