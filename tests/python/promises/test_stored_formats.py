"""What the first release stored opens whole, and gives what it gave then.

These files were written by data/write_v1.py, run on the CPU with commit bde7c04's package and the
versions in requirements-dev.txt. The other files in data/ are that commit's formats too:

    quantized_v1.pt, fp8_v1.pt        `Quantized`, in test_quant.py and test_fp8_container.py
    quantized_linear_v1.safetensors   `QuantizedLinear`'s state dict, in test_nn.py
    dsa_layer_v1.pt                   `dsa.Layer`'s state dict, and its cache with the indexer's
                                      keys and pools, in test_dsa_layer_module.py
"""

import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

import spotweld
from helpers import assert_same_bits
from models import fp8_layers, run_and_count
from spotweld import dsa

pytestmark = pytest.mark.usefixtures("_no_grad")
DATA = Path(__file__).parents[1] / "data"
ROUNDING = {"rtol": 0, "atol": 2.0**-17}
"""Of float32 values near 1, whose sums another CPU may add in another order."""


def test_a_quantized_tensor_of_each_scheme():
    stored = torch.load(DATA / "schemes_v1.pt", weights_only=True)
    assert len(stored) == 7
    for name, (q, values) in stored.items():
        assert q.scheme == getattr(spotweld, name.split(",")[0])
        assert (q.global_scale is not None) == (q.scheme == spotweld.NVFP4)
        assert_same_bits(spotweld.dequantize(q), values)


@pytest.mark.parametrize("name", ["RMSNorm", "QuantizedLinear", "own schemes", "dsa.Layer"])
def test_a_pickled_layer(name):
    pickled, arguments, expected = torch.load(DATA / "layers_v1.pt", weights_only=False)[name]
    layer = pickle.loads(pickled)
    torch.testing.assert_close(layer(*arguments), expected, **ROUNDING)
    again = pickle.loads(pickle.dumps(layer))
    again.load_state_dict(layer.state_dict())
    torch.testing.assert_close(again(*arguments), expected, **ROUNDING)


@pytest.mark.models
@pytest.mark.usefixtures("_our_matmuls")
def test_pickled_accelerated_models(tmp_path):
    stored = torch.load(DATA / "models_v1.pt", weights_only=False)
    assert len(stored) == 5
    for name, (model, inputs, expected) in stored.items():
        actual, calls = run_and_count(model, inputs)
        torch.testing.assert_close(actual, expected, **ROUNDING)
        assert calls[0]["scaled_mm" if "FP8" in name else "linear"] == (10 if "Wan" in name else 4)
        for layer in fp8_layers(model).values():
            assert_same_bits(layer.weight.dequantize(), spotweld.dequantize(layer.quantized_weight))
        if "FP8" in name:
            with pytest.raises(ValueError, match="would take its FP8 codes for weights"):
                model.save_pretrained(tmp_path)


@pytest.mark.parametrize(("entry", "scale"), [(128, 0.5), (192, 0.5), (260, 1.0)])
def test_a_latent_cache_in_each_layout(entry, scale, default_device):
    stored = safetensors.torch.load_file(DATA / "latent_caches_v1.safetensors", str(default_device))
    cache, slots, with_rope = stored[f"cache {entry}"], stored["slots"], entry > 128
    values = dsa.latent_gather(cache, slots, width=128, scale=scale, with_rope=with_rope)
    assert_same_bits(values, stored[f"values {entry}"])
    fresh, rope = torch.zeros_like(cache), stored["rope"] if with_rope else None
    dsa.latent_write(stored["kv"], None, fresh, slots, eps=0.0, scale=scale, rope=rope)
    assert_same_bits(fresh, cache)
