"""Shards a small Llama with random weights over the ranks, in BF16 and in FP8.

    torchrun --nproc-per-node 2 examples/tensor_parallel.py

Prints the error of the logits against FP32, for the unsharded and the sharded model. It uses one
GPU for each rank if there are enough, and otherwise the CPU.
"""

import copy
import os

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

import spotweld

PLAN: dict[str, ParallelStyle] = {
    "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
    "model.layers.*.self_attn.o_proj": RowwiseParallel(),
    "model.layers.*.mlp.gate_proj": ColwiseParallel(),
    "model.layers.*.mlp.up_proj": ColwiseParallel(),
    "model.layers.*.mlp.down_proj": RowwiseParallel(),
}


def pick_device() -> torch.device:
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        return torch.device("cpu")
    torch.cuda.set_device(index := int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", index)


def make_model(ranks: int) -> torch.nn.Module:
    """The sizes give each rank a whole number of 128 x 128 FP8 blocks of every weight."""
    config = transformers.LlamaConfig(
        hidden_size=256 * ranks,
        intermediate_size=512 * ranks,
        num_attention_heads=2 * ranks,
        num_key_value_heads=ranks,
        num_hidden_layers=2,
        vocab_size=1000,
    )
    model: torch.nn.Module = transformers.AutoModelForCausalLM.from_config(config)
    return model.eval()


def error(logits: torch.Tensor, exact: torch.Tensor) -> float:
    return float((logits - exact).norm() / exact.norm())


@torch.no_grad()
def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(f"Run it as: torchrun --nproc-per-node 2 {__file__}")
    device = pick_device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    ranks = dist.get_world_size()
    mesh = init_device_mesh(device.type, (ranks,))

    torch.manual_seed(0)  # Every rank makes the same model and tokens.
    stock, tokens = make_model(ranks).to(device), torch.randint(1000, (1, 16)).to(device)
    exact = stock(tokens).logits
    for name, quant in (("BF16", None), ("FP8", spotweld.FP8_GROUP)):
        single, sharded = (copy.deepcopy(stock).bfloat16() for _ in range(2))
        parallelize_module(sharded, mesh, PLAN)
        one, many = (
            error(spotweld.accelerate(model, quant=quant)(tokens).logits, exact)
            for model in (single, sharded)
        )
        if dist.get_rank() == 0:
            print(f"Error of {name}: {one:.2%} on one rank, {many:.2%} on {ranks}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
