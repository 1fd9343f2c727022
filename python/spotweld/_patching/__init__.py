"""Replaces the code of other libraries' modules, and only code that we have read.

"Stock" means the library's own class or function, as opposed to our fused subclass of it.
"""
