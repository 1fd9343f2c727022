"""The fused block of transformers' decoder-only language models, driven by a `DecoderSpec`.

Eager decoding is bound by Python, so this code reads submodules from `_modules`. That is many times
as fast as `nn.Module.__getattr__`.
"""
