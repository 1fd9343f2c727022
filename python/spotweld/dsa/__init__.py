"""DeepSeek sparse attention (DSA): GLM-5.3-Flash's attention block, and the operators inside it.

The cache holds one compressed vector for each token, its *latent*, which all heads share as both
key and value. A small *indexer* scores the earlier tokens in *pools* of a few neighbours. Each
token attends to the tokens of its best pools, and to its *tail*: the tokens after the last complete
pool.

The cache is divided into *pages* of `page_size` tokens. A token's *slot* is
`page * page_size + offset`. `Layer.forward` describes the arguments that map tokens to slots:
`block_table`, `positions` and `seq_ids`.

Attributes:
    ROPE_WIDTH: 64, the number of RoPE values in a cache entry that has them.
"""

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
