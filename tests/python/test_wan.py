"""`accelerate` on diffusers' Wan models, at small sizes with random weights."""

import copy
from types import SimpleNamespace

import pytest
import torch
from diffusers import FirstBlockCacheConfig, WanTransformer3DModel
from torch.utils._python_dispatch import TorchDispatchMode

import spotweld

LAYERS = 3
pytestmark = pytest.mark.usefixtures("_no_grad")


@pytest.fixture
def _no_grad():
    with torch.no_grad():
        yield


def make_model(device="cpu", **options):
    sizes = {"num_attention_heads": 4, "attention_head_dim": 24, "ffn_dim": 128, "text_dim": 32}
    model = WanTransformer3DModel(num_layers=LAYERS, rope_max_seq_len=32, **sizes, **options)
    for name, parameter in model.named_parameters():
        if "norm2" in name or "scale_shift_table" in name:
            parameter.add_(0.5 * torch.randn_like(parameter))
    return model.to(device).eval()


def make_inputs(per_token=True, device="cpu", dtype=torch.float32):
    return {
        "hidden_states": torch.randn(2, 16, 3, 8, 6, device=device).to(dtype),
        "timestep": 1000 * torch.rand((2, 3 * 4 * 3) if per_token else (2,), device=device),
        "encoder_hidden_states": torch.randn(2, 7, 32, device=device).to(dtype),
    }


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


def run_and_count(model, inputs):
    """The model's output, and how many of our operators it called."""

    class Counter(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.calls += function.namespace == "spotweld"
            return function(*args, **(kwargs or {}))

    with Counter() as counter:
        return model(**inputs).sample, counter.calls


@pytest.mark.parametrize("per_token", [True, False], ids=["per token", "per batch"])
@pytest.mark.parametrize("cross_attn_norm", [True, False])
def test_fp32_matches_stock(per_token, cross_attn_norm, device):
    model = make_model(device, cross_attn_norm=cross_attn_norm)
    inputs = make_inputs(per_token, device)
    expected = model(**inputs).sample
    assert spotweld.accelerate(model) is model
    actual, calls = run_and_count(model, inputs)
    assert calls == 4 * LAYERS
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


def test_autocast(default_device):
    model, inputs = make_model(default_device), make_inputs(device=default_device)
    exact = model(**inputs).sample
    with torch.autocast(default_device.type, torch.bfloat16):
        stock = model(**inputs).sample
        fused = spotweld.accelerate(model)(**inputs).sample
    assert fused.dtype == stock.dtype
    assert error(fused, exact) <= 1.1 * error(stock, exact)


def test_parameters_and_checkpoints_stay_stock(tmp_path):
    model, inputs = make_model(), make_inputs()
    before = dict(model.named_parameters())
    expected = model(**inputs).sample
    spotweld.accelerate(spotweld.accelerate(model))
    assert list(dict(model.named_parameters())) == list(before)
    assert all(parameter is before[name] for name, parameter in model.named_parameters())
    model.save_pretrained(tmp_path)
    reloaded, calls = run_and_count(WanTransformer3DModel.from_pretrained(tmp_path), inputs)
    assert calls == 0
    assert torch.equal(reloaded, expected)


def test_a_copy_is_accelerated_and_follows_its_own_weights():
    other, inputs = make_model(), make_inputs()
    twin = copy.deepcopy(spotweld.accelerate(make_model()))
    twin.load_state_dict(other.state_dict())
    actual, calls = run_and_count(twin, inputs)
    assert calls == 4 * LAYERS
    assert error(actual, other(**inputs).sample) < 1e-5


def test_compiles(default_device):
    model = spotweld.accelerate(make_model(default_device))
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
    assert [run_and_count(m, make_inputs())[1] for m in models.values()] == [4 * LAYERS] * 2


def test_a_cache_works_after_accelerating_and_is_refused_before():
    model, inputs = make_model(), make_inputs()
    expected = model(**inputs).sample
    model.enable_cache(FirstBlockCacheConfig())
    with pytest.raises(ValueError, match="before enabling offloading or caching"):
        spotweld.accelerate(model)
    model.disable_cache()
    spotweld.accelerate(model).enable_cache(FirstBlockCacheConfig())
    with model.cache_context("cond"):
        actual, calls = run_and_count(model, inputs)
    assert calls == 4 * LAYERS
    assert error(actual, expected) < 1e-5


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
    assert calls == 4 * (LAYERS - 1)
    assert error(actual, expected) < 1e-5


@pytest.mark.parametrize("model", [torch.nn.Linear(2, 2), "Wan-AI/Wan2.2-TI2V-5B", None])
def test_an_unknown_model_is_refused(model):
    with pytest.raises(ValueError, match=f"WanTransformer3DModel, got {type(model).__name__}"):
        spotweld.accelerate(model)
