"""The fused transformer blocks that all model families share.

`specs` defines what a family declares. `decoder` runs the declaration of a language model, and
`dit` that of a diffusion transformer. Only those two packages import transformers or diffusers.
"""
