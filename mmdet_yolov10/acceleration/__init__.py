"""Faster execution on CPUs and GPUs. Results change by rounding only.

`accelerate` is the entry for a model. The CUDA graphs in `cuda/` capture a whole training step or
prediction call instead, so the engine and the CUDA backend use them directly.
"""

from .cpu import accelerate

__all__ = ["accelerate"]
