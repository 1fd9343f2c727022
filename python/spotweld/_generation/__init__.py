"""The decoding loop behind an accelerated model's `generate`.

transformers prepares the call as usual, and `entry.py` hands it to us if `obstacles.py` finds
nothing against that. The loop is in `loop.py`, or in `speculation.py` if there are drafts. Both are
made of three parts:

- A `Decoder` runs the model's own `forward` over a paged cache.
- A `Choice` turns logits into tokens.
- A `Text` collects the tokens on the host, streams them, and knows when to stop.

What outlives a call, such as the pages and the CUDA graphs, is in a `Workspace`.
"""
