"""PyTorch modules that run on the fused operators.

**Sharding.** These modules, and accelerated models, work with PyTorch's `ColwiseParallel`,
`RowwiseParallel`, `SequenceParallel` and `PrepareModuleInput`, also under `torch.compile`. (The
styles take only `nn.Linear`s, which GPT-2's layers are not until they are quantized.) Kernels run
on each rank's local tensors, and `torch.distributed` does all communication. A module that has a
parallel style is not fused with its neighbours. These rules apply to DTensor inputs:

- A norm or an unsharded linear layer needs whole rows. If the input is replicated, or sharded by
  batch or token, the output has the same placement. Any other input is gathered or reduced first,
  and the output is replicated.
- A column-parallel layer replicates its input, and returns an output sharded along the last
  dimension.
- A row-parallel layer shards its input along the last dimension, and returns a `Partial` output.
  The first rank adds the bias.
- `add_and_normalize` takes two DTensors, and gives `x` the placement of `residual`.
- `quant=`, `residual=` and `out=` raise `ValueError`, as does `activation=` on a row-parallel
  layer.

**FP8 shards.** Each rank quantizes its shard to the same bytes that one rank would produce from the
whole weight. A layer that is quantized before it is sharded keeps all its scales on every rank. A
shard must not cut a block of 128 x 128, or every rank raises `ValueError`: use `FP8_ROW`, `skip` or
fewer ranks. With `FP8_ROW`, a row-parallel layer scales each rank's part of a token separately, so
its result differs from one rank's by up to FP8's own error.

**Guards.** Importing `spotweld` wraps the loading and saving methods of PyTorch, transformers and
diffusers, so that FP8 codes are never mistaken for plain weights. `load_state_dict` (even with
`strict=False`), `from_pretrained` and `torch.distributed.checkpoint.load` raise an error if a plain
layer is given codes that come with a `weight_scale_inv`. `save_pretrained` raises one, before it
writes anything, if you quantized a layer.
"""

from spotweld.nn._codes import Codes as Codes  # Private, but pickles look for it here.
from spotweld.nn._linear import QuantizedLinear
from spotweld.nn._norms import LayerNorm, RMSNorm
from spotweld.nn._weight import QuantizedWeight

__all__ = ["LayerNorm", "QuantizedLinear", "QuantizedWeight", "RMSNorm"]
