"""Spotweld's kernels under other libraries' names, argument orders and layouts."""

from spotweld.compat import flashinfer, max

__all__ = ["flashinfer", "max"]
