"""The DSA operators: the latent cache alone, and a whole attention block."""
