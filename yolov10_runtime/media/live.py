"""Reads cameras and URLs, one thread each. A live source yields its newest frame only."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from ..errors import ImageError
from .connection import SourceType, demux_until_closed, open_camera, open_url, probe_source
from .display import DisplayConverter
from .frame import Frame
from .urls import compute_source_id, redact_url
from .video import VideoDecoder

RETRY_DELAYS = (0.25, 0.5, 1, 2, 4)  # seconds; a received frame resets the sequence
TIMEOUT = 10.0  # seconds without data
MAX_PACED_LAG = 4.0  # seconds behind real time, from which a PACED source skips frames
_MAX_PENDING_READERS = 16  # started, but not known to be live
_CAMERA_INPUTS = dict(
    linux=("v4l2", "/dev/video{}"), darwin=("avfoundation", "{}"), win32=("vfwcap", "{}")
)
_log = logging.getLogger(__name__)


def is_stream(source: Any) -> bool:
    """Return whether `source` is a camera index or a URL."""
    if isinstance(source, str):
        is_index = source.isascii() and source.isdigit() and not os.path.exists(source)
        return is_index or bool(re.match(r"[A-Za-z][\w+]+://", source))
    return type(source) is int


def get_public_name(source: str | int) -> str:
    """Return the name of a camera or URL in results and messages, which holds no credentials."""
    return redact_url(str(source)) if "://" in str(source) else f"camera{source}"


def read_streams(
    sources: Iterable[str | int], stride: int, pixel_scaling: int
) -> Generator[Frame, None, None]:
    """Yield the frames of cameras and URLs in round-robin order.

    A live source neither waits for nor delays another. Files behind URLs keep their order. A source
    that fails ends with a Frame that has an `error`.

    Args:
        sources: URLs and camera indices.
        stride: the minimum difference between consecutive frame indices of a source.
        pixel_scaling: the version of the conversion from samples of more than 8 bits.
    """
    state_changed = threading.Condition()
    readers = [_Reader(source, stride, pixel_scaling, state_changed) for source in sources]
    try:
        while readers:
            with state_changed:
                reader = state_changed.wait_for(lambda: _select_ready_reader(readers))
            assert reader
            frame = reader.take_frame()
            readers.remove(reader)
            if frame and not frame.error:
                readers.append(reader)
            else:
                reader.stop()
            if frame:
                yield frame
    finally:
        for reader in readers:
            reader.stop()


def _select_ready_reader(readers: list["_Reader"]) -> "_Reader | None":
    """Start the readers that are due, and return the first whose output may be taken."""
    ordered = list(islice((r for r in readers if not r.is_live), _MAX_PENDING_READERS))
    for reader in ordered:
        if reader.ident is None:
            reader.start()
    return next((r for r in readers if (r.is_live or r is ordered[0]) and r.is_ready), None)


class _Reader(threading.Thread):
    """Decodes one source into a one-frame buffer. `state_changed` guards all readers' state."""

    def __init__(
        self, source: str | int, stride: int, pixel_scaling: int, state_changed: threading.Condition
    ) -> None:
        super().__init__(name=get_public_name(source), daemon=True)
        self.is_live = False
        self._source, self._stride, self._state_changed = source, stride, state_changed
        self._pixel_scaling = pixel_scaling
        self._stop_requested = threading.Event()
        self._buffer: tuple[Frame, Any, DisplayConverter] | None = None
        self._error: Exception | None = None
        self._is_finished = False
        self._frame_count, self._replaced_count, self._next_index = 0, 0, 0
        self._start_time: float | None = None
        self._previous_time = 0.0
        self._template, self._source_type = Frame(), SourceType.FILE
        self._first_packet: tuple | None = None  # of the previous connection
        self._has_ended_cleanly = False

    @property
    def is_ready(self) -> bool:
        return self._buffer is not None or self._is_finished

    def take_frame(self) -> Frame | None:
        """Return the buffered frame; without one, a Frame with the error, or None at the end."""
        with self._state_changed:
            buffered, self._buffer = self._buffer, None
            if buffered:
                self._next_index = (buffered[0].index or 0) + self._stride
            self._state_changed.notify_all()
        try:
            if buffered:  # converted here, so that skipped frames cost nothing
                frame, decoded, converter = buffered
                return replace(frame, image=converter.convert(decoded))
            if self._error:
                raise self._error
        except ImageError as error:
            return Frame(error=error)
        return None

    def stop(self) -> None:
        with self._state_changed:
            self._stop_requested.set()
            self._state_changed.notify_all()

    def run(self) -> None:
        try:
            source_id = compute_source_id(str(self._source))
            self._template = Frame(self.name, take=object(), source_id=source_id)
            self._read_with_retries()
        except Exception as error:  # re-raised in the consumer's thread
            self._error = error
        finally:
            with self._state_changed:
                self._is_finished = True
                self._state_changed.notify_all()

    def _read_with_retries(self) -> None:
        failure_count = 0
        while not self._stop_requested.is_set():
            previous_frame_count, reason = self._frame_count, "it ended"
            try:
                if self._read_connection():
                    return
            except ImageError as error:
                if self._source_type is SourceType.FILE:  # also before the first connection
                    raise
                reason = str(error).removeprefix(f"{self.name}: ")
            failure_count = failure_count + 1 if self._frame_count == previous_frame_count else 0
            if failure_count == len(RETRY_DELAYS):
                raise ImageError(
                    f"{self.name}: lost, after {failure_count} tries to reconnect: {reason}"
                )
            if not self._stop_requested.is_set():
                _log.warning("%s dropped; reconnecting.", self.name)
            self._stop_requested.wait(RETRY_DELAYS[failure_count])

    def _open(self) -> Any:
        if "://" in str(self._source):
            return open_url(str(self._source), self.name, TIMEOUT)
        input_format, pattern = _CAMERA_INPUTS.get(sys.platform, _CAMERA_INPUTS["linux"])
        return open_camera(pattern.format(self._source), input_format, self.name, TIMEOUT)

    def _read_connection(self) -> bool:
        """Read until the connection ends. Return whether the source itself has ended."""
        with self._open() as container:
            decoder = VideoDecoder(container, self.name, self._pixel_scaling)
            connection_time = time.monotonic()
            if not self.is_live:
                self._source_type, packets = probe_source(self._source, container, decoder)
            else:
                packets = demux_until_closed(container)
            if self._source_type is SourceType.FILE:
                self._read_file(decoder, packets)
                return True
            with self._state_changed:
                self.is_live = True
                self._state_changed.notify_all()
            if self._source_type is SourceType.LIVE:
                self._read_live(decoder, packets)
                return False
            return self._read_paced(decoder, packets, connection_time)

    def _read_file(self, decoder: VideoDecoder, packets: Iterator[Any]) -> None:
        for decoded, frame_time in decoder.decode(packets):
            if not self._publish(decoder, decoded, frame_time, None, timeout=None):
                return

    def _read_live(self, decoder: VideoDecoder, packets: Iterator[Any]) -> None:
        # Frame threading would add one frame of latency per thread.
        for decoded, _ in decoder.decode(packets, thread_type="SLICE"):
            frame_time = self._compute_elapsed_time(time.monotonic())
            if not self._publish(decoder, decoded, frame_time, time.time(), timeout=0):
                return

    def _read_paced(
        self, decoder: VideoDecoder, packets: Iterator[Any], connection_time: float
    ) -> bool:
        """Skip no frame until the consumer lags. Return whether the source proved to be a file."""
        first_packet = _read_first_packet(packets)
        if first_packet is not None:
            fingerprint = (first_packet.pts, bytes(first_packet))
            # A live source never repeats its start, so this is a file.
            if fingerprint == self._first_packet:
                self._source_type = SourceType.FILE
                if not self._has_ended_cleanly:
                    raise ImageError(f"{self.name}: interrupted after {self._frame_count} frames")
                if self._replaced_count:
                    message = (
                        "%s has no Content-Length and was read as live; %d frames were skipped."
                    )
                    _log.warning(message, self.name, self._replaced_count)
                return True
            self._first_packet, packets = fingerprint, chain([first_packet], packets)
        self._has_ended_cleanly, is_lagging = False, False
        offset = self._compute_elapsed_time(connection_time)
        offset = max(offset, self._previous_time + 1 / decoder.fps) if self._frame_count else 0
        for decoded, frame_time in decoder.decode(packets, thread_type="SLICE"):
            timeout = connection_time + frame_time + MAX_PACED_LAG - time.monotonic()
            is_lagging |= timeout <= 0
            timeout = 0 if is_lagging else timeout
            if not self._publish(decoder, decoded, offset + frame_time, time.time(), timeout):
                break
        self._has_ended_cleanly = True
        return False

    def _compute_elapsed_time(self, now: float) -> float:
        if self._start_time is None:
            self._start_time = now
        return now - self._start_time

    def _publish(
        self,
        decoder: VideoDecoder,
        decoded: Any,
        frame_time: float,
        timestamp: float | None,
        timeout: float | None,
    ) -> bool:
        """Buffer a frame, replacing one not taken within `timeout`. Return False once stopped."""
        index, self._previous_time = self._frame_count, frame_time
        self._frame_count += 1
        is_stopped = self._stop_requested.is_set
        with self._state_changed:
            self._state_changed.wait_for(lambda: self._buffer is None or is_stopped(), timeout)
            if index >= self._next_index:
                self._replaced_count += self._buffer is not None
                fields: dict = dict(index=index, fps=decoder.fps, time=frame_time)
                frame = replace(self._template, timestamp=timestamp, **fields)
                self._buffer = frame, decoded, decoder.converter
                self._state_changed.notify_all()
        return not is_stopped()


def _read_first_packet(packets: Iterator[Any]) -> Any:
    import av

    try:
        return next(packets, None)
    except av.FFmpegError:
        return None
