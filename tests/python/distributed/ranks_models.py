"""Accelerated models across two ranks, against the same model on one."""

import copy
import itertools
import os
from pathlib import Path

import pytest
import torch
import transformers
from ranks import Calls, gathered, mesh, parallelize
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
)
from transformers.distributed import DistributedConfig

import spotweld
from helpers import assert_same_bits
from models import (
    LAYERS,
    QUANTS,
    as_fp8_checkpoint,
    error,
    fp8_layers,
    make_llm,
    make_tokens,
    make_wan,
    make_wan_inputs,
)

pytestmark = pytest.mark.usefixtures("_no_grad", "_our_matmuls")
ANY_QUANT = pytest.mark.parametrize("quant", QUANTS.values(), ids=QUANTS)
EITHER_QUANT = pytest.mark.parametrize("quant", [None, spotweld.FP8_GROUP], ids=["plain", "fp8"])
LOCAL = pytest.mark.parametrize("local", [True, False], ids=["local", "dtensor"])
WHEN = pytest.mark.parametrize("when", ["before", "after"])
SIZES = {"num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 512}
"""Half of every weight is whole blocks."""
FOLDERS = itertools.count()


def assert_close(actual, stock, quant, run):
    """In FP8 a sum's last bit can move a code, so there the errors are compared with one rank's."""
    exact = run(stock)
    if quant is None:
        assert error(actual, exact) < 1e-5
    else:
        single = run(spotweld.accelerate(copy.deepcopy(stock), quant=quant))
        assert error(actual, exact) < 1.1 * error(single, exact)


def matmul(quant):
    return "linear" if quant is None else "scaled_mm"


def accelerate_and_shard(stock, quant, plan, when):
    """`when` is that of the sharding."""
    model = copy.deepcopy(stock)
    if when == "after":
        return parallelize(spotweld.accelerate(model, quant=quant), plan)
    return spotweld.accelerate(parallelize(model, plan), quant=quant)


def load_sharded(stock):
    """Each model gets a new folder, as an earlier one's weights may still be mapped."""
    folder = Path(os.environ["RANKS_STORE"]).with_name(f"model{next(FOLDERS)}")
    mesh()  # It starts the process group.
    stock.save_pretrained(folder)  # The first rank writes.
    torch.distributed.barrier()
    config = DistributedConfig(tp_size=2)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)


def apply_tp_plan(model):
    """The two steps by which `from_pretrained` shards a model."""
    mesh()
    config, _, ranks = model.prepare_distribute_model(DistributedConfig(tp_size=2))
    return model.maybe_distribute_model(model, config, ranks)


def collectives_of(model, tokens):
    """Each release has its own plan: newer ones shard the embedding too."""
    with Calls() as calls:
        model(tokens)
    assert calls.collectives["all_reduce"] >= 2 * LAYERS
    return calls.collectives


@ANY_QUANT
@pytest.mark.parametrize("name", ["Llama", "Qwen3"])
@pytest.mark.parametrize("grad", [False, True], ids=["local parameters", "dtensor parameters"])
def test_a_tp_plan(name, quant, grad):
    biases = {"attention_bias": True, "mlp_bias": True} if name == "Llama" else {}
    stock, tokens = make_llm(name, **SIZES, **biases), make_tokens()
    model = load_sharded(stock)
    expected = collectives_of(model, tokens)
    spotweld.accelerate(model, quant=quant)
    with Calls() as calls, torch.set_grad_enabled(grad):
        actual = model(tokens).logits.detach()
    assert calls.collectives == expected
    assert calls.kernels[matmul(quant)] == 7 * LAYERS + (quant is None)
    assert calls.kernels["add_rmsnorm"] == LAYERS
    # Newer plans put a hook on Qwen3's QK norms, which are then called on their own.
    is_fused = name == "Qwen3" and not model.model.layers[0].self_attn.q_norm._forward_pre_hooks
    assert calls.kernels["qk_norm_rope" if is_fused else "apply_rotary_pos_emb"] == LAYERS
    assert_close(actual, stock, quant, lambda m: m(tokens).logits)


@pytest.mark.parametrize("tied", [False, True])
def test_a_tp_plan_generates_the_stock_text(tied):
    stock, tokens = make_llm("Qwen2", **SIZES, tie_word_embeddings=tied), make_tokens()
    tokens[0, :3] = 0
    options = {"attention_mask": tokens != 0, "max_new_tokens": 4}
    model = spotweld.accelerate(load_sharded(stock))
    with torch.inference_mode():
        actual = model.generate(tokens, **options)
    assert torch.equal(actual, stock.generate(tokens, **options))


@pytest.mark.parametrize("quant", [spotweld.FP8_GROUP, spotweld.FP8_ROW], ids=["group", "row"])
def test_a_tp_plans_shards_are_quantized_to_the_bytes_of_one_rank(quant):
    stock = make_llm("Llama", dtype=torch.bfloat16, **SIZES)
    stock.model.layers[0].mlp.down_proj.weight[0, :256] = 0
    model = load_sharded(stock)
    with Calls() as calls, torch.inference_mode():
        spotweld.accelerate(model, quant=quant)
    assert calls.collectives == ({"all_reduce": 2 * LAYERS} if quant == spotweld.FP8_ROW else {})
    single = fp8_layers(spotweld.accelerate(stock, quant=quant))
    assert list(fp8_layers(model)) == list(single)
    for name, layer in fp8_layers(model).items():
        assert 2 * layer.weight.to_local().numel() == single[name].weight.numel()
        codes = layer.quantized_weight.data
        codes = codes.view(torch.uint8).full_tensor().view(codes.dtype)
        assert_same_bits(codes, single[name].quantized_weight.data)
        assert_same_bits(layer.weight_scale_inv.full_tensor(), single[name].weight_scale_inv)


def test_an_fp8_checkpoint_under_a_tp_plan_is_adopted():
    stock, tokens = make_llm("Qwen3", **SIZES), make_tokens()
    checkpoint = as_fp8_checkpoint(stock)
    single = spotweld.accelerate(copy.deepcopy(checkpoint))(tokens).logits
    model = spotweld.accelerate(apply_tp_plan(checkpoint))
    with Calls() as calls:
        actual = model(tokens).logits
    assert calls.kernels["scaled_mm"] == 7 * LAYERS
    assert calls.collectives == collectives_of(load_sharded(stock), tokens)
    exact = stock(tokens).logits
    assert error(actual, exact) < 1.1 * error(single, exact)


@pytest.mark.parametrize("quant", [spotweld.FP8_GROUP, spotweld.FP8_ROW], ids=["group", "row"])
@pytest.mark.parametrize("grad", [False, True], ids=["local parameters", "dtensor parameters"])
def test_a_tp_plan_after_quantizing(quant, grad):
    stock, tokens = make_llm("Llama", **SIZES, num_hidden_layers=1), make_tokens()
    model = apply_tp_plan(spotweld.accelerate(copy.deepcopy(stock), quant=quant))
    model.load_state_dict(model.state_dict(), assign=True)
    with torch.set_grad_enabled(grad):
        actual = model(tokens).logits.detach()
    assert_close(actual, stock, quant, lambda m: m(tokens).logits)


def test_a_tp_plan_that_cuts_a_block_is_refused_before_anything_changes():
    stock, tokens = make_llm("Llama", **SIZES | {"intermediate_size": 448}), make_tokens()
    model = load_sharded(stock)
    kinds = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=r"gate_proj: weight shards must hold whole FP8 blocks"):
        spotweld.accelerate(model, quant=spotweld.FP8_GROUP)
    assert [type(module) for module in model.modules()] == kinds
    actual = spotweld.accelerate(model, quant=spotweld.FP8_ROW)(tokens).logits
    assert_close(actual, stock, spotweld.FP8_ROW, lambda m: m(tokens).logits)

    quantized = spotweld.accelerate(stock, quant=spotweld.FP8_GROUP)
    with pytest.raises(ValueError, match=r"whole FP8 blocks of \(128, 128\), got \[224, 256\]"):
        apply_tp_plan(quantized)(tokens)


def llama_plan(local, **row_options):
    columns = ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj")
    return {
        **{f"model.layers.*.{name}": ColwiseParallel(use_local_output=local) for name in columns},
        "model.layers.*.self_attn.o_proj": RowwiseParallel(**row_options),
        "model.layers.*.mlp.down_proj": RowwiseParallel(**row_options),
    }


@ANY_QUANT
@LOCAL
@WHEN
def test_tensor_parallel_styles(quant, local, when):
    stock, tokens = make_llm("Qwen3", **SIZES, attention_bias=True), make_tokens()
    model = accelerate_and_shard(stock, quant, llama_plan(local), when)
    with Calls() as calls:
        actual = model(tokens).logits
    assert calls.collectives == {"all_reduce": 2 * LAYERS}
    assert calls.kernels[matmul(quant)] == 7 * LAYERS + (quant is None)
    assert calls.kernels["add_rmsnorm"] == calls.kernels["qk_norm_rope"] == LAYERS
    assert_close(actual, stock, quant, lambda m: m(tokens).logits)


@EITHER_QUANT
@LOCAL
@WHEN
def test_sequence_parallel_styles(quant, local, when):
    stock, tokens = make_llm("Qwen3", **SIZES, attention_bias=True), make_tokens(2, 8)
    by_token = {"output_layouts": Shard(1), "use_local_output": False}
    plan = llama_plan(local, **by_token) | {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), **by_token),
        "model.layers.*.*layernorm": SequenceParallel(use_local_output=local),
        "model.layers.*.self_attn.?_norm": SequenceParallel(sequence_dim=2, use_local_output=local),
        "model.layers.*.self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Shard(1)},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
            use_local_output=local,
        ),
        "model.layers.*.mlp": PrepareModuleInput(
            input_layouts=Shard(1), desired_input_layouts=Replicate(), use_local_output=local
        ),
        "model.norm": SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    model = accelerate_and_shard(stock, quant, plan, when)
    with Calls() as calls:
        actual = model(tokens).logits
    assert calls.collectives["reduce_scatter"] == 2 * LAYERS + 1
    assert calls.collectives["all_reduce"] == 0
    assert calls.kernels[matmul(quant)] == 7 * LAYERS + (quant is None)
    assert calls.kernels["rmsnorm"] == 4 * LAYERS + 1
    assert_close(gathered(actual), stock, quant, lambda m: m(tokens).logits)


@pytest.mark.parametrize("key_heads", [1, 4])
def test_only_a_lone_key_head_may_stay_whole(key_heads):
    stock, tokens = make_llm("Llama", **SIZES | {"num_key_value_heads": key_heads}), make_tokens()
    plan = llama_plan(local=False)
    plan["model.layers.*.self_attn.q_proj"] = plan.pop("model.layers.*.self_attn.[qkv]_proj")
    model = accelerate_and_shard(stock, None, plan, "after")
    if key_heads == 1:
        assert_close(model(tokens).logits, stock, None, lambda m: m(tokens).logits)
    else:
        with pytest.raises(ValueError, match="sharded as q_proj is, got 4 query heads and 4 key"):
            model(tokens)


def test_fp8_comes_before_fsdp():
    stock, tokens, quant = make_llm("Llama", **SIZES), make_tokens(), spotweld.FP8_GROUP
    model = fully_shard(copy.deepcopy(stock), mesh=mesh())
    with pytest.raises(ValueError, match="Call accelerate before fully_shard"):
        spotweld.accelerate(model, quant=quant)
    assert_close(model(tokens).logits, stock, None, lambda m: m(tokens).logits)
    model = fully_shard(spotweld.accelerate(copy.deepcopy(stock), quant=quant), mesh=mesh())
    assert_close(model(tokens).logits, stock, quant, lambda m: m(tokens).logits)


def test_fsdp_takes_uneven_shards_that_cut_blocks_and_loads_them():
    sizes, tokens = {"intermediate_size": 331, "num_hidden_layers": 1}, make_tokens()
    model, other = (
        spotweld.accelerate(make_llm("Llama", **sizes), quant=spotweld.FP8_GROUP) for _ in range(2)
    )
    expected = model(tokens).logits, other(tokens).logits
    for m in (model, other):
        fully_shard(m.model.layers[0], mesh=mesh())
        fully_shard(m, mesh=mesh(), reshard_after_forward=True)
    assert error(model(tokens).logits, expected[0]) < 1e-5
    with pytest.raises(ValueError, match="not sharded or offloaded"):
        model.model.layers[0].mlp.up_proj.weight.zero_()
    model.load_state_dict(other.state_dict())
    assert error(model.cpu()(tokens).logits, expected[1]) < 1e-5


def test_a_sharded_model_compiles_whole():
    stock, tokens = make_llm("Qwen3", **SIZES, num_hidden_layers=1), make_tokens()
    model = parallelize(stock, llama_plan(local=True))
    spotweld.accelerate(model, quant=spotweld.FP8_GROUP, skip="o_proj")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert error(compiled(tokens).logits, model(tokens).logits) < 1e-5


@EITHER_QUANT
@pytest.mark.parametrize("name", ["Llama", "GPT2"])
def test_unsharded_blocks_take_a_dtensor(name, quant):
    stock, x = make_llm(name), torch.randn(2, 6, 256)
    block = "model.layers.0" if name == "Llama" else "transformer.h.0"
    mlp = spotweld.accelerate(stock, quant=quant).get_submodule(f"{block}.mlp")
    expected = mlp(x)
    parallelize(mlp, PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1)))
    with Calls() as calls:
        actual = mlp(x)
    assert (calls.kernels[matmul(quant)], calls.collectives) == (3 if name == "Llama" else 2, {})
    assert error(actual.full_tensor(), expected) < 1e-5


def make_small_wan():
    """An image-to-video model, with few enough tokens for the CPU's `linear`."""
    sizes = {"attention_head_dim": 64, "ffn_dim": 256, "image_dim": 20, "added_kv_proj_dim": 256}
    inputs = make_wan_inputs(per_token=False) | {
        "hidden_states": torch.randn(2, 16, 2, 4, 4),
        "encoder_hidden_states": torch.randn(2, 512, 32),
        "encoder_hidden_states_image": torch.randn(2, 5, 20),
    }
    return make_wan(**sizes), inputs


def wan_plan(local):
    columns = ("attn?.to_[qkv]", "attn2.add_?_proj", "ffn.net.0.proj")
    rows = ("attn?.to_out.0", "ffn.net.2")
    return {
        **{f"blocks.*.{name}": ColwiseParallel(use_local_output=local) for name in columns},
        **{f"blocks.*.{name}": RowwiseParallel(use_local_output=local) for name in rows},
    }


@EITHER_QUANT
@LOCAL
@WHEN
def test_wan_normalizes_across_all_heads(quant, local, when):
    stock, inputs = make_small_wan()
    model = accelerate_and_shard(stock, quant, wan_plan(local), when)
    with Calls() as calls:
        actual = model(**inputs).sample
    assert calls.collectives == {"all_reduce": 3 * LAYERS, "all_gather": 5 * LAYERS}
    assert calls.kernels[matmul(quant)] == (10 if quant is None else 12) * LAYERS
    assert calls.kernels["modulated_layernorm"] == 3 * LAYERS
    assert calls.kernels["rmsnorm"] == 5 * LAYERS
    assert_close(actual, stock, quant, lambda m: m(**inputs).sample)


def test_wan_with_its_heads_divided_and_its_norms_split_by_token():
    stock, inputs = make_small_wan()
    plan = wan_plan(local=True) | {"blocks.*.attn?.norm_[qk]": SequenceParallel()}
    model = accelerate_and_shard(stock, None, plan, "after")
    for block in model.blocks:
        block.attn1.heads = block.attn2.heads = 2
    assert_close(model(**inputs).sample, stock, None, lambda m: m(**inputs).sample)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"blocks.*.attn1.to_qkv": ColwiseParallel()}, "without fuse_qkv_projections"),
        (
            wan_plan(True) | {"blocks.*.attn1.norm_q": SequenceParallel(use_local_output=True)},
            "must have use_local_output=False",
        ),
    ],
)
def test_what_wan_refuses(plan, message):
    stock, inputs = make_small_wan()
    if len(plan) == 1:
        stock.fuse_qkv_projections()
    with pytest.raises(ValueError, match=message):
        accelerate_and_shard(stock, None, plan, "after")(**inputs)
