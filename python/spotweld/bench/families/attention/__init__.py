"""Attention over plain tensors and over a paged cache, and the operators that go with it."""
