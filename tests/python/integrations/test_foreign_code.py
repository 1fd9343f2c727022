"""Code that Spotweld does not know, from a release or a patch, runs as it would without us."""

import copy
import functools
import importlib.util
import inspect
import io
import textwrap
import types

import pytest
import torch
import transformers
from diffusers.models import activations, attention, normalization
from diffusers.models.transformers import transformer_wan as wan
from torch import nn
from transformers.models.gemma3 import modeling_gemma3 as gemma3
from transformers.models.gpt2 import modeling_gpt2 as gpt2
from transformers.models.llama import modeling_llama as llama
from transformers.models.ministral3 import modeling_ministral3 as ministral3
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import spotweld
from models import (
    LLMS,
    blocks_of,
    calls_by_block,
    error,
    fp8_layers,
    launches,
    make_llm,
    make_tokens,
    make_wan,
    make_wan_inputs,
    row_operators,
    run_and_count,
    with_softcap,
)

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("_no_grad")]
WHEN = pytest.mark.parametrize("when", ["before", "after"])
CACHE = list(inspect.signature(llama.LlamaAttention.forward).parameters)[4]
"""The keyword of the KV cache in this release."""


def make(name):
    """A model of one block, and its inputs."""
    if name == "Wan":
        model = make_wan()
        del model.blocks[1:]
        return model, make_wan_inputs()
    return make_llm(name, num_hidden_layers=1), {"input_ids": make_tokens()}


def patched(function):
    """A patch that passes for the original, as far as `functools.wraps` can make it."""

    @functools.wraps(function, updated=())
    def patch(*arguments, **keywords):
        result = function(*arguments, **keywords)
        return result.tanh() if torch.is_tensor(result) else (result[0].tanh(), *result[1:])

    return patch


@pytest.mark.parametrize("name", LLMS)
def test_generate_is_fused_and_gives_the_stock_tokens(name):
    model, tokens = make_llm(name), make_tokens()
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    expected = with_softcap(copy.deepcopy(model)).generate(tokens, **options)
    with calls_by_block(spotweld.accelerate(model)) as calls:
        actual = model.generate(tokens, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-5
    for block, step in zip(row_operators(calls), row_operators(launches(name)), strict=True):
        assert block == {operator: 6 * count for operator, count in step.items()}


PATCHES = [
    ("Qwen3", qwen3.Qwen3DecoderLayer, "forward"),
    ("Qwen3", qwen3.Qwen3Attention, "forward"),
    ("Qwen3", qwen3.Qwen3MLP, "forward"),
    ("Qwen3", qwen3.Qwen3RMSNorm, "forward"),
    ("Qwen3", qwen3, "apply_rotary_pos_emb"),
    ("Llama", llama, "rotate_half"),
    ("Llama", llama.LlamaRotaryEmbedding, "forward"),
    ("Llama", transformers.activations.SiLUActivation, "forward"),
    ("Llama", nn.Linear, "forward"),
    ("Gemma3", gemma3.Gemma3RMSNorm, "_norm"),
    ("Ministral3", ministral3, "get_llama_4_attn_scale"),
    ("GPT2", gpt2.GPT2Block, "forward"),
    ("GPT2", gpt2.GPT2Attention, "forward"),
    ("GPT2", gpt2.GPT2MLP, "forward"),
    ("GPT2", gpt2.Conv1D, "forward"),
    ("GPT2", transformers.activations.NewGELUActivation, "forward"),
    ("GPT2", nn.LayerNorm, "forward"),
    ("GPT2", nn.Dropout, "forward"),
    ("Wan", wan.WanTransformerBlock, "forward"),
    ("Wan", wan.WanTimeTextImageEmbedding, "forward"),
    ("Wan", wan.WanAttention, "forward"),
    ("Wan", wan.WanAttnProcessor, "__call__"),
    ("Wan", wan, "_get_qkv_projections"),
    ("Wan", attention.FeedForward, "forward"),
    ("Wan", activations.GELU, "gelu"),
    ("Wan", normalization.FP32LayerNorm, "forward"),
    ("Wan", nn.RMSNorm, "forward"),
]


@WHEN
@pytest.mark.parametrize(
    ("name", "owner", "attribute"), PATCHES, ids=lambda value: getattr(value, "__name__", value)
)
@pytest.mark.filterwarnings("ignore:spotweld. a Wan block's norm")
def test_a_patch_of_a_class_or_a_helper_runs(name, owner, attribute, when, monkeypatch):
    stock, inputs = make(name)
    model, unpatched = copy.deepcopy(stock), stock(**inputs)[0]
    if when == "after":
        spotweld.accelerate(model)(**inputs)
    monkeypatch.setattr(owner, attribute, patched(getattr(owner, attribute)))
    if when == "before":
        spotweld.accelerate(model)
    expected = stock(**inputs)[0]
    assert error(expected, unpatched) > 1e-3
    assert error(model(**inputs)[0], expected) < 1e-5
    monkeypatch.undo()
    assert error(model(**inputs)[0], unpatched) < 1e-5


@pytest.mark.parametrize(
    ("name", "owner", "attribute"),
    [("Qwen3", qwen3, "eager_attention_forward"), ("Wan", wan, "dispatch_attention_fn")],
)
def test_a_patch_of_the_attention_function_runs(name, owner, attribute, monkeypatch):
    stock, inputs = make(name)
    if name != "Wan":
        stock.set_attn_implementation("eager")
    model = spotweld.accelerate(copy.deepcopy(stock))
    monkeypatch.setattr(owner, attribute, patched(getattr(owner, attribute)))
    assert error(model(**inputs)[0], stock(**inputs)[0]) < 1e-5


@pytest.mark.parametrize("path", ["mlp", "post_attention_layernorm", "mlp.up_proj"])
def test_a_patch_of_our_own_class_runs(path, monkeypatch):
    """A program that patches `type(module)` gets that."""
    stock, inputs = make("Llama")
    model = spotweld.accelerate(copy.deepcopy(stock))
    outputs = []
    for m in (stock, model):
        kind = type(m.model.layers[0].get_submodule(path))
        with monkeypatch.context() as patches:
            patches.setattr(kind, "forward", patched(kind.forward))
            outputs.append(m(**inputs).logits)
    assert error(outputs[1], outputs[0]) < 1e-5


@WHEN
def test_a_method_that_is_bound_to_an_instance_runs(when):
    """As Liger patches a loaded model."""

    def forward(self, x):
        return self.down_proj(self.gate_proj(x) * self.up_proj(x))

    stock, inputs = make("Llama")
    model = copy.deepcopy(stock)
    if when == "after":
        spotweld.accelerate(model)
    for m in (stock, model):
        m.model.layers[0].mlp.forward = types.MethodType(forward, m.model.layers[0].mlp)
    assert error(spotweld.accelerate(model)(**inputs).logits, stock(**inputs).logits) < 1e-5


def test_a_hub_kernel_for_rope_runs():
    stock, inputs = make("Llama")
    if not hasattr(stock.model.layers[0].self_attn, "_kernel_funcs"):
        pytest.skip("the package kernels is not installed")
    model = spotweld.accelerate(copy.deepcopy(stock))
    for m in (stock, model):
        (rope,) = m.model.layers[0].self_attn._kernel_funcs.values()
        rope.forward = types.MethodType(lambda self, q, k, cos, sin: (q, k), rope)
    assert error(model(**inputs).logits, stock(**inputs).logits) < 1e-5


@pytest.mark.parametrize("owner", ["kernels-community", "someone"])
def test_only_transformers_default_kernels_are_replaced(owner, monkeypatch):
    """Recent releases put them into every model that `from_pretrained` loads onto a GPU."""
    kernels, package = pytest.importorskip("kernels"), owner.replace("-", "_")
    origin = types.SimpleNamespace(repo_id=f"{owner}/rotary")
    loaded = types.SimpleNamespace(module=types.ModuleType(package), repo_info=origin)
    monkeypatch.setattr(kernels, "get_loaded_kernels", lambda: [loaded])
    forward = eval("lambda self, *_: 1 / 0", {"__name__": f"{package}.layers"})
    model, inputs = make("Llama")
    expected, block = model(**inputs).logits, model.model.layers[0]
    parts = block.input_layernorm, block.mlp.act_fn, *block.self_attn._kernel_funcs.values()
    for part in (*parts, model.model.norm):
        part.forward = types.MethodType(forward, part)
    spotweld.accelerate(model)
    if owner == "someone":
        with pytest.raises(ZeroDivisionError):
            model(**inputs)
        return
    assert spotweld.report(model).generate.state == "fused"
    assert error(model(**inputs).logits, expected) < 1e-5
    del block.mlp.act_fn.forward  # A compiled MLP calls its activation.
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert error(compiled(**inputs).logits, expected) < 1e-5


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Gives LlamaMLP another `forward`, which belongs to transformers as a new release's would."""

    def install(source):
        (path := tmp_path / "release.py").write_text(textwrap.dedent(source))
        code = importlib.util.spec_from_file_location("release", path).loader.get_code("release")
        exec(code, vars(llama), defined := {})
        monkeypatch.setattr(llama.LlamaMLP, "forward", defined["forward"])

    return install


def test_a_release_that_changes_no_statement_stays_fused(release):
    release('''
        def forward(self, x: "torch.Tensor") -> "torch.Tensor":
            """A docstring."""
            down_proj: torch.Tensor = self.down_proj(  # A comment.
                self.act_fn(self.gate_proj(x)) * self.up_proj(x),
            )
            return down_proj
    ''')
    model, inputs = make("Llama")
    assert run_and_count(spotweld.accelerate(model), inputs)[1][0]["swiglu"] == 1


CHANGED_BODY = """
    def forward(self, x):
        down_proj = self.down_proj(self.act_fn(self.gate_proj(x)) + self.up_proj(x))
        return down_proj
"""


@pytest.mark.parametrize(("quant", "bound"), [(None, 1e-5), (spotweld.FP8_GROUP, 0.15)])
def test_a_release_that_changes_a_body_keeps_that_module(quant, bound, release):
    release(CHANGED_BODY)
    model, inputs = make("Llama")
    expected = model(**inputs).logits
    actual, (calls,) = run_and_count(spotweld.accelerate(model, quant=quant), inputs)
    assert error(actual, expected) < bound
    assert (calls["swiglu"], calls["add_rmsnorm"], calls["apply_rotary_pos_emb"]) == (0, 1, 1)
    reason = spotweld.report(model)["model.layers.0.mlp"].reason
    assert reason.startswith("LlamaMLP.forward differs from the releases that Spotweld knows")


def test_a_pickle_follows_the_release_that_opens_it(release):
    stock, inputs = make("Llama")
    torch.save(spotweld.accelerate(copy.deepcopy(stock)), file := io.BytesIO())
    release(CHANGED_BODY)
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert error(model(**inputs).logits, stock(**inputs).logits) < 1e-5


def test_a_new_signature_gets_its_arguments(monkeypatch):
    model = spotweld.accelerate(make("Llama")[0])
    monkeypatch.setattr(llama.LlamaDecoderLayer, "forward", lambda self, x, y, *, z: (x, y, z))
    assert model.model.layers[0](1, 2, z=3) == (1, 2, 3)


@pytest.mark.parametrize("name", ["Llama", "GPT2"])
def test_attention_is_called_as_the_stock_block_calls_it(name):
    """A hook or a parallel plan can tell a keyword from a position, and sees the defaults."""
    stock, seen = blocks_of(make(name)[0])[0], []
    tables = {} if name == "GPT2" else {"position_embeddings": tuple(torch.ones(2, 1, 5, 64))}
    for block in (stock, spotweld.accelerate(copy.deepcopy(stock))):
        attention = block.attn if name == "GPT2" else block.self_attn
        attention.register_forward_pre_hook(
            lambda _, arguments, keywords: seen.append((len(arguments), set(keywords))),
            with_kwargs=True,
        )
        block(torch.randn(1, 5, 256), None, None, **tables)
    assert seen[0] == seen[1]


def test_positional_arguments_mean_what_they_mean_to_stock():
    stock = make("Llama")[0].model.layers[0]
    block, x = spotweld.accelerate(copy.deepcopy(stock)), torch.randn(1, 5, 256)
    tables, mask = tuple(torch.randn(2, 1, 5, 32).repeat(1, 1, 1, 2)), torch.randn(1, 1, 5, 5)
    assert error(block.self_attn(x, tables, mask)[0], stock.self_attn(x, tables, mask)[0]) < 1e-5
    arguments = (x, mask, None, None, False, tables)
    assert error(block(*arguments), stock(*arguments)) < 1e-5
    for call in (lambda: block(*arguments, None), lambda: block(*arguments, attention_mask=mask)):
        with pytest.raises(TypeError, match="too many arguments, or one of them twice"):
            call()


def test_a_patch_is_compiled(monkeypatch):
    stock, inputs = make("Llama")
    model = spotweld.accelerate(copy.deepcopy(stock))
    monkeypatch.setattr(llama.LlamaMLP, "forward", patched(llama.LlamaMLP.forward))
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert error(compiled(**inputs).logits, stock(**inputs).logits) < 1e-5


@pytest.mark.parametrize("name", ["Qwen3", "GPT2"])
@pytest.mark.parametrize("keyword", sorted({CACHE, "past_key_values"}))
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_block_fills_its_cache_under_any_name_that_stock_takes(name, keyword):
    model = spotweld.accelerate(make(name)[0])
    cache = transformers.DynamicCache(config=model.config)
    tables = {} if name == "GPT2" else {"position_embeddings": tuple(torch.ones(2, 1, 5, 64))}
    blocks_of(model)[0](torch.randn(1, 5, 256), **tables, **{keyword: cache})
    assert cache.get_seq_length() == 5


@pytest.mark.parametrize("name", LLMS)
def test_attention_gets_the_keywords_that_it_gets_from_stock(name, monkeypatch):
    seen = []

    def spy(module, q, k, v, mask, **keywords):
        seen.append({key: repr(value) for key, value in keywords.items()})
        return q.transpose(1, 2), None

    model, inputs = make(name)
    monkeypatch.setitem(llama.ALL_ATTENTION_FUNCTIONS._local_mapping, "spy", spy)
    model.config._attn_implementation = "spy"
    model(**inputs, novelty=3)
    spotweld.accelerate(model)(**inputs, novelty=3)
    if name == "Ministral3":  # Before 5.23, transformers forgot to pass these on.
        seen[0].setdefault("position_ids", seen[1]["position_ids"])
    assert seen[0] == seen[1]
    assert seen[1]["novelty"] == "3"


def test_masked_decoding_keeps_a_keyword_of_the_attention():
    model, tokens = make("Llama")[0], make_tokens()
    tokens[0, 0] = 0

    def last_logits(**keywords):
        cache = transformers.DynamicCache(config=model.config)
        model(tokens[:, :-1], attention_mask=tokens[:, :-1] != 0, **{CACHE: cache})
        return model(tokens[:, -1:], attention_mask=tokens != 0, **{CACHE: cache}, **keywords)[0]

    bias = 3 * torch.randn(2, 4, 1, 7)
    expected = last_logits(position_bias=bias)
    assert error(last_logits(), expected) > 0.01
    spotweld.accelerate(model)
    assert error(last_logits(position_bias=bias), expected) < 1e-5


def test_a_module_takes_the_stock_keywords_and_no_others():
    stock, x = make("Llama")[0].model.layers[0], torch.randn(2, 256)
    block = spotweld.accelerate(copy.deepcopy(stock))
    assert error(block.input_layernorm(hidden_states=x), stock.input_layernorm(x)) < 1e-5
    with pytest.raises(TypeError, match="novelty"):
        block.mlp(x, novelty=3)


@pytest.mark.parametrize("how", ["subclass", "patch"])
def test_a_linear_with_code_of_its_own_is_not_quantized(how, monkeypatch):
    model = make("Llama")[0]
    if how == "patch":
        monkeypatch.setattr(nn.Linear, "forward", patched(nn.Linear.forward))
    else:
        members = {"forward": patched(nn.Linear.forward)}
        model.model.layers[0].mlp.up_proj.__class__ = type("Patched", (nn.Linear,), members)
    with pytest.raises(ValueError, match=r"_proj must be a plain linear layer .* Put the layer in"):
        spotweld.accelerate(model, quant=spotweld.FP8_GROUP)
    assert not fp8_layers(model)


def test_fp8_compiles_whole_after_hidden_states_were_recorded():
    model, inputs = make("Llama")
    expected = spotweld.accelerate(model, quant=spotweld.FP8_GROUP)(
        **inputs, output_hidden_states=True
    )
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert error(compiled(**inputs).logits, expected.logits) < 1e-5
