"""Sparse latent attention (DSA): its paged FP8 cache, a whole block, and the block's operators."""

from spotweld.dsa._attention import head_linear, sparse_attention
from spotweld.dsa._cache import Cache
from spotweld.dsa._indexer import index_scores, index_write, select_tokens
from spotweld.dsa._latent import ROPE_WIDTH, latent_gather, latent_write
from spotweld.dsa._layer import Layer

__all__ = [
    "ROPE_WIDTH",
    "Cache",
    "Layer",
    "head_linear",
    "index_scores",
    "index_write",
    "latent_gather",
    "latent_write",
    "select_tokens",
    "sparse_attention",
]
