"""The 16-bit and FP8 matmuls."""
