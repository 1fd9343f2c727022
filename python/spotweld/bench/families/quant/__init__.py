"""The quantizers, alone and fused into other operators."""
