"""The fused block of diffusers' diffusion transformers (DiTs), driven by a `DiTSpec`."""
