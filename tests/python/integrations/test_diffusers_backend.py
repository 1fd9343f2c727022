"""`set_attention_backend("spotweld")`, against diffusers' native back end."""

import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn

from helpers import compiled
from models import LAYERS, OurCalls, error, make_wan, make_wan_inputs

pytestmark = [pytest.mark.usefixtures("_no_grad"), pytest.mark.models]
REAL = torch.tensor([[1, 1, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 0, 0]], dtype=torch.bool)
PADDING = REAL[:, None, None]


def operands(device, queries=7):
    return [torch.randn(2, tokens, 3, 16, device=device) for tokens in (queries, 7, 7)]


def make_flux(device):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8)}
    sizes |= {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes)
    inputs = {
        "hidden_states": torch.randn(2, 12, 4),
        "encoder_hidden_states": torch.randn(2, 5, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.rand(12, 3),
        "txt_ids": torch.zeros(5, 3),
    }
    return model.to(device).eval(), {name: x.to(device) for name, x in inputs.items()}


@pytest.mark.parametrize(("name", "count"), [("Wan", 2 * LAYERS), ("Flux", 2)])
def test_a_model_takes_it_and_gives_it_up(name, count, default_device):
    model, inputs = make_flux(default_device)
    if name == "Wan":
        model, inputs = make_wan(default_device), make_wan_inputs(device=default_device)
    expected = model(**inputs).sample
    with OurCalls() as calls:
        with diffusers.attention_backend("spotweld"):
            assert error(model(**inputs).sample, expected) < 1e-5
        model.set_attention_backend("spotweld")
        assert error(model(**inputs).sample, expected) < 1e-5
        model.reset_attention_backend()
        model(**inputs)
    assert calls.counts == {"attention": 2 * count}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"is_causal": True, "scale": 0.4}, id="causal"),
        pytest.param({"attn_mask": REAL}, id="2-D"),
        pytest.param({"attn_mask": PADDING}, id="4-D"),
        pytest.param({"attn_mask": PADDING[:1]}, id="one row"),
        pytest.param({"attn_mask": PADDING.expand(2, 3, 7, 7)}, id="expanded"),
        pytest.param({"attn_mask": PADDING.repeat(1, 3, 7, 1)}, id="repeated"),
        pytest.param({"attn_mask": ~PADDING * -10000.0}, id="additive"),
        pytest.param({"attn_mask": PADDING.float().log()}, id="infinite"),
    ],
)
def test_values(options, default_device):
    qkv = operands(default_device)
    options = {k: v.to(default_device) if k == "attn_mask" else v for k, v in options.items()}
    expected = dispatch_attention_fn(*qkv, **options)
    assert error(dispatch_attention_fn(*qkv, **options, backend="spotweld"), expected) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_mask": torch.ones(5, 7, dtype=torch.bool).tril()}, "attn_mask must be key padding"),
        ({"attn_mask": ~PADDING * -2.0}, "attn_mask must be key padding"),
        ({"attn_mask": torch.full((2, 1, 1, 7), -1e4)}, "attn_mask must be key padding"),
        ({"dropout_p": 0.1}, "dropout_p must be 0"),
        ({"is_causal": True}, "is_causal must be False"),
        ({"attention_kwargs": {"return_lse": True}}, "return_lse must be False"),
        ({"parallel_config": object()}, "context parallelism must be off"),
    ],
)
def test_what_it_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        dispatch_attention_fn(*operands("cpu", queries=5), **options, backend="spotweld")


def test_it_compiles_with_a_boolean_mask(default_device):
    qkv, mask = operands(default_device), PADDING.to(default_device)
    backend = diffusers.AttentionBackendName("spotweld")
    actual = compiled(dispatch_attention_fn, backend="aot_eager")(*qkv, mask, backend=backend)
    assert error(actual, dispatch_attention_fn(*qkv, mask)) < 1e-5
