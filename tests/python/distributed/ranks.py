"""What the cases in ranks_*.py share. test_distributed.py runs them on both ranks of a pair."""

import os
from collections import Counter
from datetime import timedelta
from functools import cache

import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

COLLECTIVES = {
    "all_reduce": "all_reduce",
    "allreduce_": "all_reduce",
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
}


@cache
def mesh():
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(os.environ["RANKS_STORE"], 2),
        rank=int(os.environ["RANK"]),
        world_size=2,
        timeout=timedelta(seconds=120),
    )
    return init_device_mesh("cpu", (2,))


def parallelize(module, plan):
    """Both ranks have the same weights, so none is sent."""
    return parallelize_module(module, mesh(), plan, src_data_rank=None)


def spread(tensor, placement):
    """A Partial's two terms are neither of them the whole."""
    if placement.is_partial():
        return DTensor.from_local(tensor * (2, -1)[mesh().get_rank()], mesh(), [placement])
    return distribute_tensor(tensor, mesh(), [placement], src_data_rank=None)


def gathered(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def my_half(tensor, dim):
    return tensor.chunk(2, dim)[mesh().get_rank()]


class Calls(TorchDispatchMode):
    """Counts this rank's kernels and collectives."""

    def __init__(self):
        super().__init__()
        self.kernels, self.collectives = Counter(), Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented  # Their plain operators come back here.
        name = function.overloadpacket.__name__
        if function.namespace == "spotweld":
            self.kernels[name] += 1
        elif "c10d" in function.namespace and name not in ("wait_tensor", "_wrap_tensor_autograd"):
            self.collectives[COLLECTIVES.get(name, name)] += 1
        return function(*args, **(kwargs or {}))
