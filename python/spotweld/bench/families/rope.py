"""RoPE, alone and after the norm of queries and keys, at the heads of real models.

A case's shape is tokens x (query heads + key heads) x head dim.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import spotweld
from spotweld import reference
from spotweld.bench.harness.case import Case, Function, Options
from spotweld.bench.harness.row_operator import Implementations, Problem, Random, cases_of

_Pair = tuple[Tensor, Tensor]


def _rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: bool,
) -> _Pair:
    if position_ids is not None:
        cos, sin = cos[position_ids], sin[position_ids]
    cos, sin = cos[:, None].to(q.dtype), sin[:, None].to(q.dtype)

    def rotated(x: Tensor) -> Tensor:
        a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        halves = [a * cos - b * sin, b * cos + a * sin]
        return torch.stack(halves, -1).flatten(-2) if interleaved else torch.cat(halves, -1)

    return rotated(q), rotated(k)


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    rows = x if len(weight) == x.shape[-1] else x.flatten(-2)
    return F.rms_norm(rows, weight.shape, weight, 1e-6).view(x.shape)


def _norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *rotation: Any, interleaved: bool
) -> _Pair:
    return _rope(_norm(q, q_weight), _norm(k, k_weight), *rotation, interleaved=interleaved)


def _with_one_table(function: Function, interleaved: bool) -> Function:
    """Adapts `function` to FlashInfer's table, whose rows hold cosines and then sines."""

    def call(table: Tensor, positions: Tensor | None, **heads: Tensor) -> Any:
        return function(*heads.values(), *table.chunk(2, -1), positions, interleaved=interleaved)

    return call


def _flashinfer(
    interleaved: bool,
    library: Any,
    q: Tensor,
    k: Tensor,
    table: Tensor,
    positions: Tensor,
    **weights: Tensor,
) -> Any:
    """FlashInfer cannot fuse a language model's QK norm, so the norms take two more launches."""
    if weights:
        q, k = library.rmsnorm(q, weights["q_weight"]), library.rmsnorm(k, weights["k_weight"])
    flat = (x.view(len(positions), -1) for x in (q, k))
    return library.apply_rope_with_cos_sin_cache(
        positions, *flat, q.shape[-1], table, not interleaved
    )


def _problem(
    tokens: tuple[int, ...],
    q_heads: int,
    k_heads: int,
    head_dim: int = 128,
    *,
    norm: str = "",
    interleaved: bool = False,
    dtype: torch.dtype = torch.bfloat16,
) -> Problem:
    """Tokens without a batch dimension come with position ids, as in a serving engine."""
    by_ids = len(tokens) == 1

    def inputs(random: Random) -> dict[str, Any]:
        q, k = random(*tokens, q_heads, head_dim), random(*tokens, k_heads, head_dim)
        arguments: dict[str, Any] = {"q": q, "k": k}
        if norm:
            for name, heads in (("q_weight", q_heads), ("k_weight", k_heads)):
                arguments[name] = random(head_dim if norm == "per head" else heads * head_dim)
        tables = spotweld.precompute_rope_embeddings(tokens[-1], head_dim, device=q.device)
        positions = torch.randperm(tokens[-1], device=q.device) if by_ids else None
        return arguments | {"table": torch.cat(tables, -1), "positions": positions}

    operator = "qk_norm_rope" if norm else "apply_rotary_pos_emb"
    functions = (
        getattr(spotweld, operator),
        getattr(reference, operator),
        _norm_rope if norm else _rope,
    )
    ours, exact, eager = (_with_one_table(function, interleaved) for function in functions)
    implementations = Implementations(
        ours, exact, eager, flashinfer=partial(_flashinfer, interleaved) if by_ids else None
    )
    shape = " x ".join(map(str, [*tokens, f"({q_heads} + {k_heads})", head_dim]))
    name = ", ".join(
        filter(None, ["qk_norm_rope" if norm else "rope", norm, shape, "interleaved" * interleaved])
    )
    return Problem(name, torch.Size(tokens).numel(), inputs, implementations, dtype)


def _video_problem(frames: int, height: int, width: int) -> Problem:
    """Wan 2.2 5B's QK norm and RoPE, through FlashInfer's API. PyTorch gets precomputed tables."""
    heads, channels, tokens = 24, (44, 42, 42), frames * height * width
    keywords = {"ppf": frames, "pph": height, "ppw": width, "head_dim": sum(channels)}
    keywords |= {f"num_heads_{name}": heads for name in "qkv"}
    keywords |= {
        f"num_{axis}_channels": count
        for axis, count in zip(("frame", "height", "width"), channels, strict=True)
    }

    def make_tables(device: torch.device) -> Tensor:
        places = torch.unravel_index(torch.arange(tokens, device=device), (frames, height, width))
        by_axis = [
            torch.stack(spotweld.precompute_rope_embeddings(tokens, count, device=device))[:, place]
            for count, place in zip(channels, places, strict=True)
        ]
        return torch.cat(by_axis, -1)

    def inputs(random: Random) -> dict[str, Any]:
        qkv = random(1, tokens, 3 * heads * 128)
        if not tables:
            tables.extend(make_tables(qkv.device))
        return {"qkv": qkv, "q_weight": random(heads * 128), "k_weight": random(heads * 128)}

    def by_tables(function: Function) -> Function:
        def call(qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> Any:
            q, k, v = qkv.unflatten(-1, (3, heads, -1)).unbind(2)
            return *function(q, k, q_weight, k_weight, *tables, interleaved=True), v.contiguous()

        return call

    def fused(library: Any, **arguments: Tensor) -> Any:
        return library.fused_qk_rmsnorm_rope(**arguments, **keywords)

    tables: list[Tensor] = []
    ours = partial(fused, spotweld.compat.flashinfer)
    implementations = Implementations(
        ours, by_tables(reference.qk_norm_rope), by_tables(_norm_rope), flashinfer=fused
    )
    return Problem(
        f"fused_qk_rmsnorm_rope, {tokens} x 3 x {heads} x 128", tokens, inputs, implementations
    )


def cases(options: Options) -> Iterator[Case]:
    qwen3 = partial(_problem, q_heads=40, k_heads=8, norm="per head")
    wan = partial(_problem, norm="across heads", interleaved=True)
    on_gpu = [
        *(_problem((tokens,), 32, 8) for tokens in (1, 64, 2048, 16384)),
        _problem((2, 8192), 32, 8),
        _problem((2, 1024), 16, 16, 64, dtype=torch.float16),
        _problem((16384,), 64, 8, 64),
        _problem((8192,), 128, 1, 64, interleaved=True),
        *(qwen3((tokens,)) for tokens in (1, 64, 2048, 16384)),
        *(wan((1, 27280), heads, heads) for heads in (12, 24, 40)),
        _video_problem(5, 12, 32),
        _video_problem(31, 22, 40),
    ]
    on_cpu = [
        _problem((1024,), 32, 8),
        _problem((1024,), 32, 8, dtype=torch.float32),
        qwen3((1024,)),
        wan((1, 1024), 24, 24),
    ]
    yield from cases_of("RoPE", on_gpu, on_cpu, options)
