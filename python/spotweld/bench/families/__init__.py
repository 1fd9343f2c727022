"""The cases of each family. A module's `cases` builds no tensor until one of them runs."""

from collections.abc import Callable, Iterable
from itertools import chain

from spotweld.bench.families import activation, dit, norm, rope, softmax
from spotweld.bench.families.attention import cache_and_merge
from spotweld.bench.families.attention import suite as attention
from spotweld.bench.families.dsa import block, latent_cache
from spotweld.bench.families.generate import suite as generate
from spotweld.bench.families.matmul import linear, random_shapes, scaled_mm
from spotweld.bench.families.models import suite
from spotweld.bench.families.quant import formats, fp8
from spotweld.bench.families.sampling import sampler, serving
from spotweld.bench.harness.case import Case, Options

FAMILIES: dict[str, Callable[[Options], Iterable[Case]]] = {
    "norm": norm.cases,
    "softmax": softmax.cases,
    "activation": activation.cases,
    "rope": rope.cases,
    "sampling": lambda options: chain(sampler.cases(options), serving.cases(options)),
    "dit": dit.cases,
    "quant": lambda options: chain(fp8.cases(options), formats.cases(options)),
    "linear": linear.cases,
    "scaled_mm": scaled_mm.cases,
    "random_shapes": random_shapes.cases,
    "dsa": lambda options: chain(latent_cache.cases(options), block.cases(options)),
    "generate": generate.cases,
    # These two come last, because they would disturb the others. The final model stays in memory,
    # and FlashAttention-3 is imported from vLLM, which changes torch.compile's settings.
    "models": suite.cases,
    "attention": lambda options: chain(attention.cases(options), cache_and_merge.cases(options)),
}
