"""What pickles of accelerated models name. test_stored_formats.py runs the first release's."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import spotweld
from models import LLAMAS, LLMS, make_llm, make_wan

V1 = Path(__file__).parents[1] / "data/models_v1.pt"
V1_CLASSES = {
    "_llama": [
        name + part
        for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
        for part in ("DecoderLayer", "Attention", "MLP", "RMSNorm")
    ],
    "_gpt2": ["GPT2Block", "GPT2Attention", "GPT2MLP", "Conv1D"],
    "_wan": ["WanTransformerBlock", "WanTimeTextImageEmbedding", "FeedForward"],
    "_wan_attention": ["WanAttnProcessor"],
    "_linears": ["Linear"],
}


def round_trip(model):
    """The copy that pickling gives, and the names of ours that the pickle has."""
    names = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    other = Unpickler(io.BytesIO(pickle.dumps(model))).load()
    return other, {name for name in names if name.startswith("spotweld")}


def classes(model):
    return [(type(m), type(getattr(m, "processor", None))) for m in model.modules()]


def find(module, name):
    return pickle.loads(f"cspotweld.integrations.{module}\n{name}\n.".encode())


@pytest.mark.models
@pytest.mark.parametrize("name", [*LLMS, "Wan"])
def test_a_pickle_names_one_function(name):
    model = spotweld.accelerate(make_wan() if name == "Wan" else make_llm(name))
    other, names = round_trip(model)
    assert names == {"spotweld.integrations.new_fused"}
    assert classes(other) == classes(model)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_quantized_models_pickle_names_no_private_module(device):
    model = spotweld.accelerate(make_llm("Llama"), quant=spotweld.FP8_GROUP).to(device)
    other, names = round_trip(model)
    assert "spotweld.nn.QuantizedLinear" in names
    assert [name for name in names if "._" in name] == []
    assert classes(other) == classes(model)


def test_a_subclass_of_a_fused_class_is_copied_as_itself():
    norm = spotweld.accelerate(make_llm("Llama")).model.norm
    norm.__class__ = type("Mine", (type(norm),), {})
    assert type(copy.deepcopy(norm)) is type(norm)


@pytest.mark.models
def test_each_class_of_the_first_release_is_the_one_that_accelerate_uses_now():
    models = [make_wan(), *(make_llm(name, num_hidden_layers=1) for name in [*LLAMAS, "GPT2"])]
    used = {kind for m in models for pair in classes(spotweld.accelerate(m)) for kind in pair}
    for module, names in V1_CLASSES.items():
        found = [find(module, name) for name in names]
        assert [kind.__name__ for kind in found] == names
        assert used.issuperset(found)
    with pytest.raises(AttributeError, match="GemmaMLP"):
        find("_llama", "GemmaMLP")


def test_a_model_of_the_first_release_keeps_its_refusals_when_pickled_again(tmp_path):
    model, _ = round_trip(torch.load(V1, weights_only=False)["Wan, FP8_GROUP"][0])
    with pytest.raises(ValueError, match="would take its FP8 codes for weights"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="scales would be lost"):
        model.blocks[0].attn1.fuse_projections()


def test_a_process_that_has_imported_nothing_opens_them(tmp_path):
    """Unpickling a lone Conv1D imports no model's module, so its family has to be looked for."""
    layer = spotweld.accelerate(make_llm("GPT2")).transformer.h[0].mlp.c_fc
    (tmp_path / "layer").write_bytes(pickle.dumps(layer))
    program = """
import pickle, sys
assert pickle.loads(b"cspotweld.integrations._linears\\nLinear\\n.").__name__ == "Linear"
assert "transformers" not in sys.modules
layer = pickle.load(open(sys.argv[1], "rb"))
assert type(layer).__module__.startswith("spotweld.") and "diffusers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "layer"], check=True, timeout=300)
