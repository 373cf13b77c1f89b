"""Winograd's F(4x4, 3x3) convolution (Lavin and Gray, arXiv 1509.09308), in fp32.

An input tile and a kernel are each transformed to 36 terms. Their 36 products give the output
tile, for which a direct convolution needs 144. oneDNN has no such kernel for AVX2.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

_IS_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2" and torch.backends.mkl.is_available()
_TILE = 4
_TERM_COUNT = _TILE + 2  # per axis
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # less rounding error than the usual 0, 1 and 2
_CACHED_ELEMENTS_PER_THREAD = 2**18
# Below these, the transforms cost more than the products save.
_TRAINING_MINIMUM, _INFERENCE_MINIMUM = (32, 1600), (64, 600)  # channels, pixels in the batch
_MAX_PIXELS = 2**15  # per chunk: the cached transform matrices take 100 bytes for each pixel


def _build_evaluation_matrix(length: int) -> np.ndarray:
    """Returns the map from `length` polynomial coefficients to values at _POINTS and infinity."""
    return np.vstack([np.vander(_POINTS, length, increasing=True), np.eye(length)[-1]])


_KERNEL_TRANSFORM = torch.from_numpy(np.kron(*[_build_evaluation_matrix(3)] * 2)).float()
# Indexed by a tile's margin: 0 for an output tile, 1 for an input tile.
_TILE_TRANSFORMS = (
    _build_evaluation_matrix(_TILE),
    np.linalg.inv(_build_evaluation_matrix(_TERM_COUNT)).T.round(12),
)


def _build_axis_transform(size: int, margin: int) -> sparse.csr_matrix:
    """Returns the map from an axis of `size` pixels to (term, tile), with zero padding."""
    tile_count = math.ceil(size / _TILE)
    padded = np.zeros((_TERM_COUNT, tile_count, tile_count * _TILE + 2 * margin))
    for tile in range(tile_count):
        padded[:, tile, tile * _TILE : (tile + 1) * _TILE + 2 * margin] = _TILE_TRANSFORMS[margin]
    return sparse.csr_matrix(padded.reshape(-1, padded.shape[2])[:, margin : margin + size])


@lru_cache(maxsize=256)
def _build_passes(count: int, height: int, width: int, margin: int, transpose: bool) -> list[tuple]:
    """Returns one sparse matrix per axis, as an embedding bag's (indices, offsets, weights)."""
    rows = sparse.kron(sparse.identity(count), _build_axis_transform(height, margin), "csr")
    first = sparse.kron(rows, sparse.identity(width), "csr")
    second = sparse.kron(
        sparse.identity(rows.shape[0]), _build_axis_transform(width, margin), "csr"
    )
    shape = (count, _TERM_COUNT, -1, _TERM_COUNT, math.ceil(width / _TILE))
    second = second[np.arange(second.shape[0]).reshape(shape).transpose(1, 3, 0, 2, 4).ravel()]
    return [
        tuple(map(torch.from_numpy, (m.indices, m.indptr, m.data.astype(np.float32))))
        for m in ((second.T.tocsr(), first.T.tocsr()) if transpose else (first, second))
    ]


def _apply_passes(values: Tensor, shape: torch.Size, margin: int, transpose: bool) -> Tensor:
    """Returns `values` times the transform of feature maps of `shape`, as (rows, channels)."""
    # An embedding bag gathers, multiplies and sums in one compiled loop.
    rows = values.detach().reshape(-1, shape[1])
    for indices, offsets, weights in _build_passes(shape[0], *shape[2:], margin, transpose):
        rows = F.embedding_bag(
            indices, rows, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
        )
    return rows


def _compute_terms(x: Tensor, margin: int) -> Tensor:
    """Returns the (36, tiles, channels) terms of (batch, channels, height, width) feature maps."""
    rows = _apply_passes(x.permute(0, 2, 3, 1), x.shape, margin, transpose=False)
    return rows.view(_TERM_COUNT**2, -1, x.shape[1])


def _write_pixels(terms: Tensor, margin: int, output: Tensor) -> None:
    """Applies the transpose of `_compute_terms` to `terms`, into `output`."""
    pixels = output.permute(0, 2, 3, 1)
    pixels.copy_(_apply_passes(terms, output.shape, margin, transpose=True).view(pixels.shape))


def _iter_chunks(x: Tensor) -> Iterator[slice]:
    """Yields slices of the batch whose terms fit in the CPU cache."""
    pixels = min(_CACHED_ELEMENTS_PER_THREAD * torch.get_num_threads() // x.shape[1], _MAX_PIXELS)
    step = max(pixels // (x.shape[2] * x.shape[3]), 1)
    return (slice(start, start + step) for start in range(0, len(x), step))


def _allocate_like(x: Tensor, channels: int) -> Tensor:
    shape = (len(x), channels, *x.shape[2:])
    return torch.empty(shape, dtype=x.dtype, memory_format=torch.channels_last)


def transform_kernel(weight: Tensor) -> Tensor:
    """Returns the (36, out, in) terms of an (out, in, 3, 3) weight."""
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    return (_KERNEL_TRANSFORM @ taps).view(-1, *weight.shape[:2])


def apply_kernel(x: Tensor, kernel: Tensor) -> Tensor:
    """Returns the convolution of `x` with a result of `transform_kernel`, without gradients."""
    output = _allocate_like(x, kernel.shape[1])
    for chunk in _iter_chunks(x):
        _write_pixels(_compute_terms(x[chunk], 1) @ kernel.mT, 0, output[chunk])
    return output


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return apply_kernel(x, transform_kernel(weight))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        kernel = transform_kernel(weight)
        kernel_gradient = torch.zeros_like(kernel)
        input_gradient = _allocate_like(x, x.shape[1]) if ctx.needs_input_grad[0] else None
        for chunk in _iter_chunks(x):
            terms = _compute_terms(gradient[chunk], 0)
            kernel_gradient.baddbmm_(terms.mT, _compute_terms(x[chunk], 1))
            if input_gradient is not None:
                _write_pixels(terms @ kernel, 1, input_gradient[chunk])
        taps = _KERNEL_TRANSFORM.T @ kernel_gradient.flatten(1)
        return input_gradient, taps.view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1)


def is_faster(x: Tensor, conv: nn.Conv2d, is_training: bool) -> bool:
    """Returns whether Winograd's method can replace `conv` on `x`, and is faster."""
    min_channels, min_pixels = _TRAINING_MINIMUM if is_training else _INFERENCE_MINIMUM
    pixel_count = x.shape[2] * x.shape[3]
    return (
        _IS_AVX2
        and x.is_cpu
        and x.dtype == torch.float32
        and type(conv) is nn.Conv2d  # quantisation's subclasses compute something else
        and (conv.kernel_size, conv.stride, conv.groups) == ((3, 3), (1, 1), 1)
        and conv.in_channels >= min_channels
        and min_pixels / max(len(x), 1) <= pixel_count <= _MAX_PIXELS
    )


def is_applicable(x: Tensor, conv: nn.Conv2d) -> bool:
    """Returns whether `convolve` should replace `conv` for the training input `x`."""
    return (
        is_faster(x, conv, is_training=True)
        and conv.bias is None
        and conv.weight.requires_grad
        and torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
    )


def convolve(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """Returns `conv(x)` for (batch, channels, height, width) input, at stride 1 and padding 1."""
    return _Winograd.apply(x, conv.weight)
