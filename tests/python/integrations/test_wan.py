"""`accelerate` on diffusers' Wan models, at small sizes with random weights."""

import copy
from types import SimpleNamespace

import accelerate
import diffusers
import peft
import pytest
import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

import spotweld
from models import LAYERS, error, fp8_layers, make_llm, run_and_count
from models import make_wan as make_model
from models import make_wan_inputs as make_inputs

pytestmark = pytest.mark.usefixtures("_no_grad", "_our_matmuls")
EITHER_QUANT = pytest.mark.parametrize("quant", [None, spotweld.FP8_GROUP], ids=["plain", "fp8"])
WHEN = pytest.mark.parametrize("when", ["before", "after"])


def bound(quant):
    """Of the error against the stock float32 model."""
    return 1e-5 if quant is None else 0.04


def fused_blocks(calls):
    return sum(
        block["modulated_layernorm"] + block["gated_residual"] == 4 and block["qk_norm_rope"] == 1
        for block in calls
    )


@pytest.mark.parametrize("per_token", [True, False], ids=["per token", "per batch"])
@pytest.mark.parametrize("cross_attn_norm", [True, False])
def test_fp32_matches_stock(per_token, cross_attn_norm, device):
    model = make_model(device, cross_attn_norm=cross_attn_norm)
    inputs = make_inputs(per_token, device)
    expected = model(**inputs).sample
    assert spotweld.accelerate(model) is model
    actual, calls = run_and_count(model, inputs)
    assert fused_blocks(calls) == LAYERS
    assert error(actual, expected) < 1e-5


@pytest.mark.parametrize("per_token", [True, False], ids=["per token", "per batch"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("fp32_norms", [True, False])
def test_half_is_as_accurate_as_stock(per_token, dtype, fp32_norms, default_device, tmp_path):
    make_model().save_pretrained(tmp_path)
    stock = WanTransformer3DModel.from_pretrained(tmp_path, torch_dtype=dtype).to(default_device)
    if not fp32_norms:
        torch.nn.Module.to(stock, dtype)
    inputs = make_inputs(per_token, default_device, dtype)
    exact = copy.deepcopy(stock).float()(**{k: v.float() for k, v in inputs.items()}).sample
    fused = spotweld.accelerate(copy.deepcopy(stock))
    assert error(fused(**inputs).sample, exact) <= 1.1 * error(stock(**inputs).sample, exact)


@pytest.mark.parametrize("first_frame", [0, 500])
def test_equal_timesteps_are_embedded_once(first_frame, default_device):
    model, inputs = make_model(default_device), make_inputs(device=default_device)
    inputs["timestep"].fill_(500)[:, :12] = first_frame
    expected = model(**inputs).sample
    with torch.profiler.profile(record_shapes=True) as profile:
        actual = spotweld.accelerate(model)(**inputs).sample
    assert error(actual, expected) < 1e-5
    shapes = [event.input_shapes[:2] for event in profile.events() if event.name == "aten::linear"]
    assert [[len({first_frame, 500}), 96], [6 * 96, 96]] in shapes


@pytest.mark.cuda
@EITHER_QUANT
def test_it_replays_in_a_cuda_graph(quant):
    model = spotweld.accelerate(make_model("cuda").bfloat16(), quant=quant)
    inputs, graph = make_inputs(True, "cuda", torch.bfloat16), torch.cuda.CUDAGraph()
    model(**inputs)
    with torch.cuda.graph(graph):
        actual = model(**inputs).sample
    inputs["timestep"].mul_(0.5)
    graph.replay()
    assert error(actual, model(**inputs).sample) < (0.01 if quant is None else 0.03)


def test_autocast(default_device):
    model, inputs = make_model(default_device), make_inputs(device=default_device)
    exact = model(**inputs).sample
    with torch.autocast(default_device.type, torch.bfloat16):
        stock = model(**inputs).sample
        fused = spotweld.accelerate(model)(**inputs).sample
    assert fused.dtype == stock.dtype
    assert error(fused, exact) <= 1.1 * error(stock, exact)


@pytest.mark.models
def test_parameters_and_checkpoints_stay_stock(tmp_path):
    model, inputs = make_model(), make_inputs()
    before = dict(model.named_parameters())
    expected = model(**inputs).sample
    spotweld.accelerate(spotweld.accelerate(model))
    assert list(dict(model.named_parameters())) == list(before)
    assert all(parameter is before[name] for name, parameter in model.named_parameters())
    model.save_pretrained(tmp_path)
    reloaded, calls = run_and_count(WanTransformer3DModel.from_pretrained(tmp_path), inputs)
    assert not any(calls)
    assert torch.equal(reloaded, expected)


def test_a_copy_is_accelerated_and_follows_its_own_weights():
    other, inputs = make_model(), make_inputs()
    twin = copy.deepcopy(spotweld.accelerate(make_model()))
    twin.load_state_dict(other.state_dict())
    actual, calls = run_and_count(twin, inputs)
    assert fused_blocks(calls) == LAYERS
    assert error(actual, other(**inputs).sample) < 1e-5


@EITHER_QUANT
def test_compiles(quant, default_device):
    model = spotweld.accelerate(make_model(default_device), quant=quant)
    inputs = make_inputs(device=default_device)
    expected = model(**inputs).sample
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    assert error(model(**inputs).sample, expected) < 1e-5


def test_forward_works_with_grad_enabled():
    model, inputs = spotweld.accelerate(make_model()), make_inputs()
    expected = model(**inputs).sample
    with torch.enable_grad():
        actual = model(**inputs).sample
        with pytest.raises(RuntimeError, match="inference only"):
            actual.sum().backward()
    assert error(actual, expected) < 1e-5


def test_a_pipeline_has_all_its_transformers_accelerated():
    models = {"transformer": make_model(), "transformer_2": make_model()}
    spotweld.accelerate(SimpleNamespace(components={**models, "vae": None}))
    for model in models.values():
        assert fused_blocks(run_and_count(model, make_inputs())[1]) == LAYERS


DENOISERS = {
    "Flux2Klein": ("Flux2Transformer2DModel", "num_layers", "num_single_layers"),
    "ZImage": ("ZImageTransformer2DModel", "n_layers", "n_refiner_layers"),
    "HunyuanVideo": ("HunyuanVideoTransformer3DModel", "num_layers", "num_single_layers"),
}
"""By pipeline: the class, and the options that count its blocks."""


@pytest.mark.models
@EITHER_QUANT
@pytest.mark.parametrize("name", DENOISERS)
def test_a_pipeline_with_another_denoiser_is_refused_untouched(name, quant):
    """Their text encoders are models that we know."""
    pipeline = getattr(diffusers, f"{name}Pipeline")
    with torch.device("meta"):
        kind = getattr(diffusers, DENOISERS[name][0])
        denoiser = kind(**dict.fromkeys(DENOISERS[name][1:], 1))
    encoder = make_llm("Llama" if name == "HunyuanVideo" else "Qwen3")
    parts = dict.fromkeys(pipeline._get_signature_keys(pipeline)[0])
    pipe = pipeline(**parts | {"text_encoder": encoder, "transformer": denoiser})
    kinds = [type(module) for module in encoder.modules()]
    with pytest.raises(ValueError, match=f"denoiser must be .* got {kind.__name__} in a {name}"):
        spotweld.accelerate(pipe, quant=quant)
    pipe.transformer = None
    with pytest.raises(ValueError, match=r"denoiser must be .* got none"):
        spotweld.accelerate(pipe, quant=quant)
    assert [type(module) for module in encoder.modules()] == kinds


@pytest.mark.models
@pytest.mark.parametrize("quant", [spotweld.FP8_GROUP, spotweld.FP8_ROW], ids=["group", "row"])
@pytest.mark.usefixtures("_our_attention")
def test_fp8_is_fed_by_the_norms_and_the_gelu(quant, default_device):
    model, inputs = make_model(default_device), make_inputs(device=default_device)
    expected = model(**inputs).sample
    actual, calls = run_and_count(spotweld.accelerate(model, quant=quant), inputs)
    # Only the two attentions' outputs and the text are quantized by a launch of their own.
    norms = {"modulated_layernorm": 3, "gated_residual": 1, "qk_norm_rope": 1, "rmsnorm": 2}
    assert calls == [{**norms, "attention": 2, "scaled_mm": 10, "quantize": 3}] * LAYERS
    assert all(name.startswith("blocks.") for name in fp8_layers(model))
    assert error(actual, expected) < bound(quant)


def test_gelu_is_the_matmuls_epilogue(default_device):
    model = make_model(default_device).bfloat16()
    inputs = make_inputs(False, default_device, torch.bfloat16)
    inputs["hidden_states"] = inputs["hidden_states"][:, :, :1, :4, :4]
    calls = run_and_count(spotweld.accelerate(model), inputs)[1]
    assert [(block["linear"], block["gelu"]) for block in calls] == [(10, 0)] * LAYERS


@pytest.mark.models
@EITHER_QUANT
@pytest.mark.parametrize("fused_projections", [False, True])
def test_image_to_video(quant, fused_projections):
    model, inputs = make_model(image_dim=20, added_kv_proj_dim=96), make_inputs(per_token=False)
    inputs["encoder_hidden_states"] = torch.randn(2, 512, 32)
    inputs["encoder_hidden_states_image"] = torch.randn(2, 9, 20)
    if fused_projections:
        model.fuse_qkv_projections()
    expected = model(**inputs).sample
    actual, calls = run_and_count(spotweld.accelerate(model, quant=quant), inputs)
    assert fused_blocks(calls) == LAYERS
    assert error(actual, expected) < bound(quant)


@pytest.mark.models
def test_no_projections_are_fused_if_some_are_fp8():
    model = spotweld.accelerate(make_model(), quant=spotweld.FP8_GROUP, skip="blocks.0")
    inputs, keys = make_inputs(), list(model.state_dict())
    expected = model(**inputs).sample
    for fuse in (model.fuse_qkv_projections, model.blocks[1].attn1.fuse_projections):
        with pytest.raises(ValueError, match=r"scales would be lost\. Call it before"):
            fuse()
    assert list(model.state_dict()) == keys
    assert torch.equal(model(**inputs).sample, expected)


@EITHER_QUANT
@WHEN
def test_another_processor_gets_plain_tensors(quant, when):
    class Doubling(WanAttnProcessor):
        def __call__(self, attn, hidden_states, *rest):
            return super().__call__(attn, 2 * hidden_states, *rest)

    def change(model):
        model.set_attn_processor(Doubling())

    actual, expected, _ = run_changed(change, quant, when)
    assert error(actual, expected) < bound(quant)


def run_changed(change, quant, when):
    """Ours, the stock model's output and our calls, with a change before or after `accelerate`."""
    stock, inputs = make_model(), make_inputs()
    model = copy.deepcopy(stock)
    if when == "after":
        spotweld.accelerate(model, quant=quant)
    for m in (stock, model):
        torch.manual_seed(1)
        change(m)
    if when == "before":
        spotweld.accelerate(model, quant=quant)
    with stock.cache_context("cond"), model.cache_context("cond"):
        calls = run_and_count(model, inputs)[1]
        stock(**inputs)
        return model(**inputs).sample, stock(**inputs).sample, calls


CACHES = {
    "first block": diffusers.FirstBlockCacheConfig,
    "broadcast": lambda: diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        spatial_attention_block_identifiers=("blocks",),
        current_timestep_callback=lambda: 500,
    ),
}


@pytest.mark.models
@EITHER_QUANT
@WHEN
@pytest.mark.parametrize("cache", CACHES)
def test_a_cache(quant, when, cache):
    actual, expected, calls = run_changed(lambda m: m.enable_cache(CACHES[cache]()), quant, when)
    assert fused_blocks(calls) == LAYERS
    assert error(actual, expected) < bound(quant)


@pytest.mark.models
@EITHER_QUANT
@WHEN
def test_lora(quant, when):
    def change(model):
        targets = ["to_q", "to_out.0", "net.0.proj", "net.2"]
        options = {"r": 4, "lora_alpha": 16, "init_lora_weights": False}
        model.add_adapter(peft.LoraConfig(target_modules=targets, **options))

    actual, expected, calls = run_changed(change, quant, when)
    assert fused_blocks(calls) == LAYERS
    assert error(actual, expected) < bound(quant)


OFFLOADS = {
    "model": lambda model, device: accelerate.cpu_offload_with_hook(model, device),
    "sequential": lambda model, device: accelerate.cpu_offload(model, device),
    "block": lambda model, device: model.enable_group_offload(device, num_blocks_per_group=2),
    "leaf": lambda model, device: model.enable_group_offload(device, offload_type="leaf_level"),
}


@EITHER_QUANT
@WHEN
@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.filterwarnings("ignore:spotweld. a Wan block's norm")
def test_cpu_offload(quant, when, offload, default_device):
    model, inputs = make_model(), make_inputs()
    expected = model(**inputs).sample
    if when == "after":
        spotweld.accelerate(model, quant=quant)
    OFFLOADS[offload](model, default_device)
    if when == "before" and quant is not None and offload != "model":
        with pytest.raises(ValueError, match="before enabling offloading"):
            spotweld.accelerate(model, quant=quant)
        assert not fp8_layers(model)
        quant = None
    spotweld.accelerate(model, quant=quant)
    actual, calls = run_and_count(model, {k: v.to(default_device) for k, v in inputs.items()})
    if offload in ("sequential", "leaf"):  # These wrap the norms.
        assert all(block["apply_rotary_pos_emb"] == 1 for block in calls)
    else:
        assert fused_blocks(calls) == LAYERS
    assert all(block["scaled_mm"] == (0 if quant is None else 10) for block in calls)
    assert error(actual, expected) < (1e-3 if quant is None else bound(quant))  # TF32 on a GPU.


@EITHER_QUANT
@pytest.mark.filterwarnings("ignore:spotweld. a Wan block's norm")
def test_each_module_can_be_hooked(quant):
    stock, inputs = make_model(), make_inputs()
    model = spotweld.accelerate(copy.deepcopy(stock), quant=quant)
    for path, _ in stock.blocks[1].named_modules():
        seen = []

        def hook(module, arguments, output, seen=seen):
            seen.append((arguments[0], output))
            return 1.5 * output

        outputs = []
        for m in (stock, model):
            with m.blocks[1].get_submodule(path).register_forward_hook(hook):
                outputs.append(m(**inputs).sample)
        assert error(outputs[1], outputs[0]) < bound(quant), path
        assert len(seen) in (0, 2), path  # Lists of modules are never called.
        for theirs, ours in zip(*seen, strict=True):
            assert error(ours, theirs) < 3 * bound(quant), path


@pytest.mark.parametrize("change", ["hooked", "replaced"])
def test_a_changed_norm_is_not_bypassed(change):
    model, inputs = make_model(), make_inputs()
    if change == "hooked":
        model.blocks[1].norm3.register_forward_hook(lambda module, arguments, output: 2 * output)
    else:
        model.blocks[1].norm3 = torch.nn.RMSNorm(96)
    expected = model(**inputs).sample
    with pytest.warns(UserWarning, match="runs diffusers' own code"):
        actual, calls = run_and_count(spotweld.accelerate(model), inputs)
    assert fused_blocks(calls) == LAYERS - 1
    assert error(actual, expected) < 1e-5


@pytest.mark.parametrize("model", [torch.nn.Linear(2, 2), "Wan-AI/Wan2.2-TI2V-5B", None])
def test_an_unknown_model_is_refused(model):
    with pytest.raises(ValueError, match=f"WanTransformer3DModel, got {type(model).__name__}"):
        spotweld.accelerate(model)
