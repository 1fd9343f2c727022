"""Adapters, weight syncs and checkpoints of a model with quantized layers."""

import copy
import gc
import json
import pickle
import subprocess
import sys
import weakref
from dataclasses import replace

import accelerate as huggingface
import diffusers
import peft
import pytest
import safetensors.torch
import torch
import transformers

from helpers import assert_same_bits
from models import (
    as_fp8_checkpoint,
    error,
    fake_quantized,
    fp8_layers,
    make_llm,
    make_tokens,
    make_wan,
    make_wan_inputs,
    run_and_count,
)
from spotweld import FP8_BLOCK, FP8_GROUP, FP8_ROW, accelerate
from spotweld.bench.families.generate.models import weight_bytes
from spotweld.nn import QuantizedLinear, QuantizedWeight, _checkpoints

pytestmark = [pytest.mark.usefixtures("_no_grad"), pytest.mark.models]
REFUSAL = r"would take its FP8 codes for weights.*state_dict"


def small_llm(name="Qwen3", **options):
    return make_llm(name, num_hidden_layers=1, **options)


def lora(targets, **options):
    return peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)


def with_adapter(model, dora):
    is_gpt2 = model.config.model_type == "gpt2"
    targets = ["c_attn", "attn.c_proj", "c_fc"] if is_gpt2 else ["q_proj", "v_proj", "down_proj"]
    torch.manual_seed(1)
    model = peft.get_peft_model(model, lora(targets, use_dora=dora, fan_in_fan_out=is_gpt2))
    for name, parameter in model.named_parameters():
        if "magnitude" in name:  # It starts as the norm that it is divided by.
            parameter *= 0.75 + 0.5 * torch.rand_like(parameter)
    return model.eval()


@pytest.mark.parametrize("name", ["Qwen3", "GPT2"])
@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
@pytest.mark.parametrize("when", ["merged", "added", "after"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_runs_merges_and_unmerges(name, dora, when):
    """An emulation rounds inputs and weights once. Two writes double the square of that error."""
    stock, tokens = small_llm(name), make_tokens()
    merged = with_adapter(copy.deepcopy(stock), dora).merge_and_unload()
    without, expected = stock(tokens).logits, merged(tokens).logits
    limit = 1.2 * 2**0.5 * error(fake_quantized(merged, FP8_GROUP)(tokens).logits, expected)
    assert error(without, expected) > 2 * limit
    if when == "after":
        model = with_adapter(accelerate(stock, quant=FP8_GROUP), dora)
    else:
        model = with_adapter(stock, dora)
        if when == "merged":
            model.merge_adapter()
        accelerate(model, quant=FP8_GROUP)
    assert error(model(tokens).logits, expected) < limit
    if when != "merged":
        model.merge_adapter(safe_merge=dora)
        assert error(model(tokens).logits, expected) < limit
    model.unmerge_adapter()
    assert error(model(tokens).logits, expected) < limit
    with model.disable_adapter():
        assert error(model(tokens).logits, without) < limit


ADAPTERS = {
    "lora": lambda: lora(["c_proj"]),
    "dora": lambda: lora(["c_proj"], use_dora=True),
    "ia3": lambda: peft.IA3Config(
        target_modules=["c_proj"], feedforward_modules=[], init_ia3_weights=False
    ),
}


@pytest.mark.parametrize("config", ADAPTERS.values(), ids=ADAPTERS)
@pytest.mark.filterwarnings("ignore:Already following adapters", "ignore:Unmerge result")
def test_unmerging_gives_back_the_bits_from_before_the_merges(config, default_device):
    model = accelerate(small_llm("GPT2", device=default_device), quant=FP8_GROUP)
    layer = model.transformer.h[0].attn.c_proj
    before = copy.deepcopy(layer.quantized_weight)
    model = peft.get_peft_model(model, config())
    model.add_adapter("other", config())
    for merges in ([["default"]], [["default"], ["other"]], [["other", "default"]]):
        for names in merges:
            model.merge_adapter(names)
        assert not torch.equal(layer.weight_scale_inv, before.scale)
        model.unmerge_adapter()
        assert_same_bits(layer.quantized_weight, before)
    with pytest.raises(ValueError, match="as_stock"):
        layer.weight.clone()


@torch.inference_mode()
def test_unfusing_gives_back_the_bits_from_before_the_fusion():
    model = accelerate(make_wan(), quant=FP8_GROUP)
    model.add_adapter(lora(["to_q", "net.2"]))
    before = copy.deepcopy(model.state_dict())
    model.fuse_lora(lora_scale=0.5)
    model.unfuse_lora()
    assert_same_bits(model.state_dict(), before)


def test_unmerging_keeps_what_was_written_since_the_merge():
    model = with_adapter(accelerate(small_llm(), quant=FP8_GROUP), dora=False)
    adapter = model.get_base_model().model.layers[0].mlp.down_proj
    model.merge_adapter()
    expected = adapter.weight.neg_() - adapter.get_delta_weight("default")
    model.unmerge_adapter()
    assert error(adapter.weight.dequantize(), expected) < 2**-4


def test_an_unloaded_adapter_leaves_no_copy_of_the_weight():
    def count():
        gc.collect()
        return sum(type(each) is QuantizedWeight for each in gc.get_objects())

    model = with_adapter(accelerate(small_llm(), quant=FP8_GROUP), dora=False)
    before = count()
    model.merge_and_unload()
    assert count() == before


@pytest.mark.parametrize("undo", ["unfuse_lora", "disable_lora"])
def test_diffusers_takes_a_fused_adapter_out_again(undo):
    stock, inputs = make_wan(), make_wan_inputs()
    stock.add_adapter(lora(["to_q", "to_out.0", "net.2"], lora_alpha=16))
    stock.fuse_lora()
    model = accelerate(copy.deepcopy(stock), quant=FP8_GROUP)
    for m in (stock, model):
        getattr(m, undo)()
    assert error(model(**inputs).sample, stock(**inputs).sample) < 0.04
    assert not any(getattr(module, "merged", False) for module in model.modules())


def test_an_adapter_stays_merged_in_an_offloaded_weight():
    model, tokens = with_adapter(small_llm(), dora=False), make_tokens()
    model.merge_adapter()
    huggingface.cpu_offload(accelerate(model, quant=FP8_GROUP), "cpu")
    expected = model(tokens).logits
    with pytest.raises(ValueError, match="not sharded or offloaded, for unmerging"):
        model.unmerge_adapter()
    with pytest.raises(ValueError, match="for unmerging"), model.disable_adapter():
        model(tokens)
    assert torch.equal(model(tokens).logits, expected)


def test_layerwise_casting_leaves_the_quantized_layers():
    stock, inputs = make_wan(), make_wan_inputs()
    model = accelerate(copy.deepcopy(stock), quant=FP8_GROUP)
    before = copy.deepcopy(model.blocks.state_dict())
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    assert error(model(**inputs).sample, stock(**inputs).sample) < 0.06
    assert_same_bits(model.blocks.state_dict(), before)


@pytest.mark.parametrize("quant", [FP8_GROUP, FP8_ROW], ids=["group", "row"])
def test_a_weight_sync_gives_the_model_that_quantizing_would(quant, default_device):
    model, trained = (small_llm(device=default_device, dtype=torch.bfloat16) for _ in range(2))
    tokens = make_tokens(device=default_device)
    accelerate(model, quant=quant)
    for parameter, new in zip(model.parameters(), trained.parameters(), strict=True):
        parameter.data.copy_(new.to(parameter.dtype))
    actual, calls = run_and_count(model, tokens)
    assert calls[0]["scaled_mm"] == 4
    assert torch.equal(actual, accelerate(trained, quant=quant)(tokens).logits)


@pytest.mark.parametrize("names", [["up_proj"], ["gate_proj", "up_proj"]], ids=["one", "all"])
def test_merged_layers_may_load_codes_of_another_dtype(names):
    stock, x = small_llm().model.layers[0], torch.randn(2, 256)
    mlp = accelerate(copy.deepcopy(stock), quant=FP8_GROUP).mlp
    for name in names:
        scheme = replace(FP8_BLOCK, dtype=torch.float8_e5m2)
        other = QuantizedLinear.from_linear(getattr(stock.mlp, name), scheme)
        getattr(mlp, name).load_state_dict(other.state_dict())
    assert torch.equal(mlp(x), mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)))


@pytest.mark.parametrize("name", ["Qwen3", "GPT2"])
def test_weights_are_read_and_written_in_the_stock_layout(name):
    model, trained = accelerate(small_llm(name), quant=FP8_GROUP), small_llm(name)
    for parameter, new in zip(model.parameters(), trained.parameters(), strict=True):
        view = parameter.as_stock() if isinstance(parameter, QuantizedWeight) else parameter
        view.copy_(new)
        torch.testing.assert_close(view.clone(), new, rtol=2**-4, atol=1e-5)
    assert_same_bits(model.state_dict(), accelerate(trained, quant=FP8_GROUP).state_dict())


def test_a_gpt2_weight_is_scaled_directly():
    weight = accelerate(small_llm("GPT2"), quant=FP8_GROUP).transformer.h[0].attn.c_proj.weight
    expected = 2 * weight.dequantize()
    assert torch.equal(weight.mul_(2).dequantize(), expected)


DIRECT_USES = {
    "copy_": lambda layer, new: layer.weight.data.copy_(new),
    "data": lambda layer, new: setattr(layer.weight, "data", new),
    "assignment": lambda layer, new: setattr(layer, "weight", new),
    "flat": lambda layer, new: layer.weight.view(-1).copy_(new.flatten()),
    "add_": lambda layer, new: layer.weight.add_(0.01 * new),
    "transpose": lambda layer, new: layer.weight.T.add_(0.01 * new.T),
    "part": lambda layer, _: layer.weight[0].zero_(),
    "source": lambda layer, new: new.copy_(layer.weight),
    "vector": lambda layer, _: torch.nn.utils.parameters_to_vector(layer.parameters()),
    "cast": lambda layer, _: layer.weight.double(),
    "row": lambda layer, _: layer.weight[0].tolist(),
    "numpy": lambda layer, _: layer.weight.numpy(),
    "pickled": lambda layer, new: pickle.loads(pickle.dumps(layer.weight)) - new,
}


@pytest.mark.parametrize("use", DIRECT_USES.values(), ids=DIRECT_USES)
def test_a_gpt2_refuses_uses_that_could_mean_either_layout(use):
    layer = accelerate(small_llm("GPT2"), quant=FP8_GROUP).transformer.h[0].attn.c_proj
    before = copy.deepcopy(layer.state_dict())
    for each in (layer, copy.deepcopy(layer).float(), pickle.loads(pickle.dumps(layer))):
        with pytest.raises(ValueError, match=r"through weight\.as_stock\(\)"):
            use(each, torch.randn(layer.weight.shape))
        assert_same_bits(each.state_dict(), before)


def test_diffusers_offloads_quantized_groups_to_disk(default_device, tmp_path):
    model, inputs = accelerate(make_wan(), quant=FP8_GROUP), make_wan_inputs(device=default_device)
    expected = copy.deepcopy(model).to(default_device)(**inputs).sample
    model.enable_group_offload(
        default_device, num_blocks_per_group=2, offload_to_disk_path=tmp_path
    )
    for _ in range(2):
        assert torch.equal(model(**inputs).sample, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@pytest.mark.filterwarnings("ignore:spotweld. a Wan block's norm")
def test_diffusers_offloads_quantized_groups_on_a_stream(level):
    model, inputs = accelerate(make_wan(), quant=FP8_GROUP), make_wan_inputs(device="cuda")
    expected = copy.deepcopy(model).cuda()(**inputs).sample
    options = {"num_blocks_per_group": 1, "use_stream": True, "record_stream": True}
    model.enable_group_offload(torch.device("cuda"), offload_type=level, **options)
    for _ in range(2):  # At leaf level the norms are diffusers', which moves some codes.
        assert error(model(**inputs).sample, expected) < 0.03


def by_hand(model):
    mlp = model.model.layers[0].mlp
    mlp.up_proj = QuantizedLinear.from_linear(mlp.up_proj)


QUANTIZED = {
    "whole": (small_llm, lambda m: accelerate(m, quant=FP8_GROUP)),
    "layers": (small_llm, lambda m: accelerate(m.model.layers, quant=FP8_GROUP)),
    "by hand": (small_llm, by_hand),
    "GPT-2": (lambda: small_llm("GPT2"), lambda m: accelerate(m.transformer.h, quant=FP8_ROW)),
    "Wan": (make_wan, lambda m: accelerate(m.blocks[1], quant=FP8_GROUP)),
}


@pytest.mark.parametrize(("make", "quantize"), QUANTIZED.values(), ids=QUANTIZED)
def test_save_pretrained_refuses_before_it_writes(make, quantize, tmp_path):
    model = make()
    quantize(model)
    for other in (model, copy.deepcopy(model)):
        with pytest.raises(ValueError, match=REFUSAL):
            other.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=REFUSAL):
        type(model).save_pretrained(model, tmp_path, state_dict=model.state_dict())
    assert not list(tmp_path.iterdir())

    fresh = make()
    quantize(fresh)
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(untied(model))))
    assert_same_bits(fresh.state_dict(), model.state_dict())


def untied(model):
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


def test_a_library_that_is_imported_after_the_layer_was_made_is_guarded(tmp_path):
    program = """
import sys, pytest, spotweld
layer = spotweld.nn.QuantizedLinear(8, 8)
assert "transformers" not in sys.modules
import transformers
model = transformers.PreTrainedModel(transformers.PreTrainedConfig())
model.own, model.quantized = spotweld.nn.RMSNorm(8), layer
with pytest.raises(ValueError, match="would take its FP8 codes for weights"):
    model.save_pretrained(sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=300)


STOCK_FILES = {
    "transformers": (small_llm, "model.safetensors"),
    "diffusers": (make_wan, "diffusion_pytorch_model.safetensors"),
}


@pytest.mark.parametrize(("make", "file"), STOCK_FILES.values(), ids=STOCK_FILES)
def test_a_stock_model_does_not_load_codes_as_weights(make, file, tmp_path):
    stock = make()
    stock.save_pretrained(tmp_path)
    plain, state = untied(stock), untied(accelerate(copy.deepcopy(stock), quant=FP8_GROUP))
    with pytest.raises(RuntimeError, match="weight must be values for a plain layer"):
        stock.load_state_dict(state, strict=False)
    assert_same_bits(untied(stock), plain)
    safetensors.torch.save_file(state, tmp_path / file)
    with pytest.raises(ValueError, match="weight must be values for a plain layer"):
        type(stock).from_pretrained(tmp_path)

    safetensors.torch.save_file(state | plain, tmp_path / file)  # Values, with scales left over.
    assert_same_bits(untied(type(stock).from_pretrained(tmp_path)), plain)
    stock.load_state_dict(state | plain, strict=False)


def test_a_pipeline_with_a_quantized_part_is_not_saved(tmp_path):
    parts = {"tokenizer": None, "text_encoder": None, "vae": None}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(transformer=make_wan(), scheduler=scheduler, **parts)
    accelerate(pipeline.transformer.blocks, quant=FP8_GROUP)
    for name in (*parts, "transformer_2"):
        pipeline._optional_components = [*pipeline._optional_components, name]
    with pytest.raises(ValueError, match=REFUSAL):
        pipeline.save_pretrained(tmp_path)
    assert not (tmp_path / "model_index.json").exists()


@pytest.mark.parametrize("name", ["Qwen3", "GPT2"])
def test_a_part_that_keeps_its_dtype_is_saved_as_stock(name, tmp_path):
    model, tokens = small_llm(name), make_tokens()
    expected = model(tokens).logits
    accelerate(model.transformer.h if name == "GPT2" else model.model.layers)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(tokens).logits, expected)


@pytest.mark.parametrize("through", ["peft", "transformers"])
def test_an_adapter_alone_is_saved(through, tmp_path):
    model = accelerate(small_llm(), quant=FP8_GROUP)
    if through == "peft":
        model = peft.get_peft_model(model, lora(["q_proj"]))
    else:
        model.add_adapter(lora(["q_proj"]))
    model.save_pretrained(tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    assert [key.split(".")[-2] for key in sorted(saved)] == ["lora_A", "lora_B"]


def checkpoint_of(stock):
    model = as_fp8_checkpoint(stock)
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return model


def test_an_adopted_checkpoint_is_saved_as_it_came(tmp_path):
    model = checkpoint_of(small_llm())
    model.save_pretrained(tmp_path / "stock")
    accelerate(model).save_pretrained(tmp_path / "ours")
    stock, ours = (tmp_path / "stock", tmp_path / "ours")
    assert json.loads((ours / "config.json").read_text()) == json.loads(
        (stock / "config.json").read_text()
    )
    assert (ours / "model.safetensors").read_bytes() == (stock / "model.safetensors").read_bytes()


@pytest.mark.parametrize("change", ["quantized too", "input scheme", "no config"])
def test_an_adopted_checkpoint_that_its_config_does_not_describe_is_not_saved(change, tmp_path):
    stock = small_llm()
    model = checkpoint_of(stock)
    mlp = model.model.layers[0].mlp
    if change == "quantized too":
        mlp.down_proj = stock.model.layers[0].mlp.down_proj
    accelerate(model.model.layers, quant=FP8_GROUP)
    if change == "input scheme":
        mlp.down_proj.input_scheme = FP8_ROW
    elif change == "no config":
        del model.config.quantization_config
    with pytest.raises(ValueError, match=REFUSAL):
        model.save_pretrained(tmp_path)


def test_a_checkpoints_static_scales_are_used():
    """They are small enough to clip, which dynamic ones never do."""
    stock, tokens = small_llm(), make_tokens(1, 1)
    model = as_fp8_checkpoint(stock)
    for index, (name, layer) in enumerate(model.named_modules()):
        if name.endswith("_proj"):
            scale = torch.tensor(1e-4 * index)
            layer.activation_scale = torch.nn.Parameter(scale)

            def rounded(_, inputs, scale=scale):
                return (inputs[0] / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

            stock.get_submodule(name).register_forward_pre_hook(rounded)
    keys = set(model.state_dict())
    assert error(accelerate(model)(tokens).logits, stock(tokens).logits) < 1e-4
    assert set(model.state_dict()) == keys


def test_the_benchmark_counts_the_bytes_that_are_held():
    model = accelerate(small_llm(), quant=FP8_GROUP)
    held = sum(tensor.nbytes for key, tensor in model.state_dict().items() if "embed" not in key)
    assert weight_bytes(model) == held


def test_a_quantized_model_is_freed_without_the_collector():
    model = accelerate(small_llm(), quant=FP8_GROUP)
    gc.collect()
    gc.disable()
    try:
        codes = [weakref.ref(layer.weight.codes) for layer in fp8_layers(model).values()]
        del model
        assert codes
        assert not any(reference() is not None for reference in codes)
    finally:
        gc.enable()


def test_the_loading_guards_pass_on_what_they_do_not_know():
    """Older releases of transformers give their method lists of keys."""
    adjust = _checkpoints.guard_transformers_load(lambda model, missing, unexpected: unexpected)
    assert adjust(torch.nn.Identity(), ["a"], unexpected=["b"]) == ["b"]
    assert _checkpoints.guard_diffusers_load(lambda: {"model": 1})() == {"model": 1}
