"""Schedules frames onto decoding threads and same-shape batches, preserving their order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from .concurrency import map_in_threads
from .cores import count_usable_cores
from .errors import ImageError
from .media.frame import Frame
from .media.sources import has_live_source
from .pipeline import Pipeline, PreparedInput, Result

_MIN_FRAMES_FOR_THREADS = 4
_MAX_DECODE_THREADS = 8  # more only contend for the GIL
# These bound the inputs that are queued behind an incomplete batch.
_MAX_WAITING_BATCHES, _MAX_WAITING_BYTES = 8, 2**29


@dataclass
class _Slot:
    """A frame's position in the output order, with its input or its result."""

    item: PreparedInput | None
    result: Result | None = None
    byte_count: int = 0


def predict_frames(pipeline: Pipeline, frames: Iterator[Frame], inputs: Any) -> Iterator[Result]:
    """Returns an iterator over each frame's Prediction or ImageError, in order.

    Args:
        pipeline: the call's settings. Its `throughput` and `batch_size` may be modified.
        frames: from `iter_frames(inputs)`.
        inputs: the caller's sources, whose type decides whether frames may be prefetched.
    """
    if has_live_source(inputs):  # prefetching would add latency
        return map(pipeline.predict_frame, frames)
    if isinstance(inputs, Iterator):  # a generator may reuse its buffer
        frames = (f if f.image is None else replace(f, image=f.image.copy()) for f in frames)
    first_frames, backend = list(islice(frames, _MIN_FRAMES_FOR_THREADS)), pipeline.backend
    if len(first_frames) < 2:
        return map(pipeline.predict_frame, first_frames)
    if isinstance(inputs, Iterator) and first_frames[0].path is None and not pipeline.scale:
        pipeline.batch_size = pipeline.batch_size or 1  # it may be a camera: add no latency
    frames, is_long = chain(first_frames, frames), len(first_frames) == _MIN_FRAMES_FOR_THREADS
    # At a fixed scale, one image uses all cores, and several may not fit in memory.
    pipeline.throughput = is_long and not pipeline.scale
    if backend.is_on_gpu:
        max_threads = min(count_usable_cores(), _MAX_DECODE_THREADS)
        thread_count = max_threads if pipeline.throughput else int(is_long)
    else:  # one more thread than streams, to decode while the others infer
        thread_count = (backend.stream_count + 1) * pipeline.throughput
    if pipeline.get_batch_size((pipeline.imgsz,) * 2) == 1 and not backend.is_thread_affine:
        return map_in_threads(pipeline.predict_frame, frames, thread_count)
    return _Batcher(pipeline).run(map_in_threads(pipeline.prepare_input, frames, thread_count))


class _Batcher:
    """Groups inputs by shape. One batch runs on the device while the next is collected."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._slots, self._byte_count = pipeline, deque[_Slot](), 0
        self._groups: dict[tuple, list[_Slot]] = {}  # by input shape, oldest first
        self._running: tuple[list[_Slot], Callable] | None = None

    def run(self, items: Iterable[PreparedInput | ImageError]) -> Iterator[Result]:
        batch_size = self._pipeline.get_batch_size((self._pipeline.imgsz,) * 2)
        max_slots = _MAX_WAITING_BATCHES * batch_size
        for item in items:
            self._add_input(item)
            yield from self._pop_results()
            while len(self._slots) > max_slots or self._byte_count > _MAX_WAITING_BYTES:
                yield from self._complete_oldest()
        while self._slots:
            yield from self._complete_oldest()

    def _add_input(self, item: PreparedInput | ImageError) -> None:
        if isinstance(item, ImageError):
            self._slots.append(_Slot(None, item))
            return
        image = item.frame.image
        slot = _Slot(item, byte_count=item.pixels.nbytes + (0 if image is None else image.nbytes))
        self._slots.append(slot)
        self._byte_count += slot.byte_count
        key = (item.tile_shape, item.pixels.shape)
        batch_size = 1 if item.tile_shape else self._pipeline.get_batch_size(item.pixels.shape)
        self._groups.setdefault(key, []).append(slot)
        if len(self._groups[key]) >= batch_size:
            self._start_group(key)
            if batch_size == 1:
                self._finish_running_batch()

    def _start_group(self, key: tuple) -> None:
        slots = self._groups.pop(key)
        finish = self._pipeline.start_batch([slot.item for slot in slots if slot.item])
        self._finish_running_batch()
        self._running = slots, finish

    def _finish_running_batch(self) -> None:
        if self._running:
            (slots, finish), self._running = self._running, None
            for slot, result in zip(slots, finish()):
                slot.item, slot.result = None, result

    def _complete_oldest(self) -> Iterator[Result]:
        key = next(iter(self._groups), None)
        if key and self._groups[key][0] is self._slots[0]:
            self._start_group(key)
        self._finish_running_batch()
        return self._pop_results()

    def _pop_results(self) -> Iterator[Result]:
        while self._slots and (result := self._slots[0].result) is not None:
            self._byte_count -= self._slots.popleft().byte_count
            yield result
