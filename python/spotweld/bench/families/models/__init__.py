"""Whole models, before and after `accelerate`."""
