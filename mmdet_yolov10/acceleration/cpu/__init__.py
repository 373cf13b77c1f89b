"""Faster kernels and memory allocation for CPUs. Results change by rounding only."""

from .unit import accelerate

__all__ = ["accelerate"]
