"""Reads and writes video through PyAV, as a player displays it and with each frame's own time."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ImageError
from .display import DisplayConverter
from .frame import Frame
from .images import validate_pixel_count
from .timeline import Timeline

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mj2", ".avi", ".divx", ".mkv"}
    | {".webm", ".mpg", ".mpeg", ".mpe", ".vob", ".ts", ".mts", ".m2ts", ".m2t", ".wmv", ".asf"}
    | {".flv", ".ogv", ".ogm", ".mxf", ".dav", ".dv", ".nut", ".rm", ".rmvb", ".wtv", ".ivf"}
    # Elementary streams
    | {".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".h266", ".266", ".vvc", ".h263"}
    | {".obu", ".av1", ".m1v", ".m2v", ".mpv", ".vc1", ".mjpeg", ".mjpg", ".y4m"}
)
_TEXT_ART_FORMATS = ("tty", "bin", "xbin", "adf", "idf")  # FFmpeg renders these as video
_TIME_BASE = Fraction(1, 90_000)
_BT709, _BT601 = 1, 6  # as numbered by ITU-T H.273


def is_video(path: str) -> bool:
    """Return whether the path has a video's suffix."""
    return os.path.splitext(path)[1].lower() in VIDEO_SUFFIXES


def has_video_content(path: str) -> bool:
    """Return whether the file, whatever its suffix, is a video and not a still image."""
    with suppress(ImageError), _open_container(path) as container:
        return not (_is_still_image(container) or container.format.name in _TEXT_ART_FORMATS)
    return False


def read_frame_count(path: str) -> int:
    """Return the frame count in the video's header, which may be inexact; 0 if it has none."""
    with suppress(ImageError), _open_container(path) as container:
        return container.streams.best("video").frames
    return 0


def read_video(path: str, stride: int, pixel_scaling: int) -> Iterator[Frame]:
    """Yield every `stride`-th frame of a video file, decoded to BGR.

    Raises:
        ImageError: if the file cannot be opened; or after its last decodable frame, if damaged.
    """
    with _open_container(path) as container:
        decoder, sequence_token = VideoDecoder(container, path, pixel_scaling), object()
        for index, (frame, time) in enumerate(decoder.decode(container.demux())):
            if index % stride == 0:
                image = decoder.converter.convert(frame)
                yield Frame(path, image, index, decoder.fps, time, sequence_token)


def _open_container(path: str) -> Any:
    import av  # only video needs it

    try:
        # A playlist under a video's name could otherwise make FFmpeg fetch URLs.
        options = dict(protocol_whitelist="file")
        container = av.open(os.path.abspath(path), options=options)
    except av.FFmpegError as error:
        raise ImageError(f"{path}: the video cannot be opened ({error.strerror})") from None
    if not container.streams.video:
        container.close()
        raise ImageError(f"{path}: the file has no video stream")
    return container


def _is_still_image(container: Any) -> bool:
    return container.format.name.endswith(("_pipe", "image2", "image2pipe"))


class VideoDecoder:
    """Decodes the main video stream of an open `av` container.

    Args:
        name: the source's name in error messages.
        pixel_scaling: see `DisplayConverter`.

    Attributes:
        fps: the nominal frame rate.
        converter: converts the decoded frames to arrays.
    """

    def __init__(self, container: Any, name: str, pixel_scaling: int) -> None:
        from av.format import Flags

        self._container, self._name = container, name
        self.stream = stream = container.streams.best("video") or container.streams.video[0]
        if stream.codec_context is None:
            raise ImageError(f"{name}: FFmpeg has no decoder for the video's codec")
        validate_pixel_count(stream.codec_context.height, stream.codec_context.width, name)
        self._allows_discontinuities = bool(container.format.flags & Flags.ts_discont.value)
        # An elementary stream's average_rate is a constant default.
        is_elementary = container.format.flags & Flags.no_timestamps.value
        self.fps = float((not is_elementary and stream.average_rate) or stream.guessed_rate or 30)
        # Image viewers ignore the pixel density that FFmpeg reports as an aspect ratio.
        aspect_ratio = None if _is_still_image(container) else stream.sample_aspect_ratio
        self.converter = DisplayConverter(name, float(aspect_ratio or 1), pixel_scaling)

    def decode(
        self, packets: Iterable[Any], thread_type: str = "AUTO"
    ) -> Iterator[tuple[Any, float]]:
        """Yield each `av.VideoFrame` with its strictly increasing time in seconds from the first.

        Raises:
            ImageError: after the last decodable frame, if the video is truncated or damaged.
        """
        self.stream.codec_context.thread_type = thread_type
        timeline, time_base = Timeline(self._allows_discontinuities), self.stream.time_base
        # AVI stores only decoding times; FFmpeg's guesses of pts are out of order with B-frames.
        field = "dts" if self._container.format.name == "avi" else "pts"
        for frame in self._decode_packets(packets):
            ticks = getattr(frame, field)
            timestamp = None if ticks is None else float(ticks * time_base)
            duration = float((frame.duration or 0) * time_base) or 1 / self.fps
            yield frame, timeline.compute_time(timestamp, duration)

    def _decode_packets(self, packets: Iterable[Any]) -> Iterator[Any]:
        import av

        frame_count, end_time, is_damaged = 0, 0.0, False
        packets_since_corruption: int | None = None
        try:
            for packet in packets:
                if packet.pts is not None:  # of any stream: the audio may be longer than the video
                    end_ticks = packet.pts + (packet.duration or 0)
                    end_time = max(end_time, float(end_ticks * packet.time_base))
                if packet.stream is not self.stream:
                    continue
                # MPEG-TS also flags an intact packet just before a concatenated file's key frame.
                if packets_since_corruption is not None:
                    packets_since_corruption += 1
                    is_damaged |= packets_since_corruption > 2
                    if packet.is_keyframe and self._allows_discontinuities:
                        packets_since_corruption = None
                elif packet.is_corrupt:
                    packets_since_corruption = 0
                try:
                    frames = packet.decode()
                except av.InvalidDataError:  # a recording may begin between two key frames
                    frames, is_damaged = (), is_damaged or frame_count > 0
                for frame in frames:
                    frame_count += 1
                    yield frame
        except av.FFmpegError:
            is_damaged = True
        with suppress(av.FFmpegError):  # raised if the demuxer's last packet drained the decoder
            for frame in self.stream.decode(None):
                frame_count += 1
                yield frame
        # Where the clock may restart, the duration is only an estimate from the last timestamp.
        duration = 0 if self._allows_discontinuities else self._container.duration or 0
        duration /= av.time_base
        if not frame_count:
            raise ImageError(f"{self._name}: the video cannot be decoded")
        if 0 < end_time < 0.9 * duration - 0.2:
            raise ImageError(
                f"{self._name}: the video is truncated at {end_time:.1f} of {duration:.1f} seconds"
            )
        if is_damaged or packets_since_corruption is not None:
            raise ImageError(
                f"{self._name}: the video is damaged; {frame_count} frames could be decoded"
            )


class VideoWriter:
    """Writes an H.264 file with colour tags and a variable frame rate.

    Args:
        path: the file to create.
        shape: (height, width) of the video; frames of another size are scaled to it.
        fps: the nominal frame rate.
    """

    def __init__(self, path: Path, shape: tuple[int, int], fps: float) -> None:
        import av

        self._create_frame = av.VideoFrame.from_ndarray
        self._container = av.open(os.fspath(path), "w")
        rate = Fraction(fps if 0.001 < fps < 600 else 30).limit_denominator(1001)
        self._stream: Any = self._container.add_stream("h264", rate, dict(preset="ultrafast"))
        codec = self._stream.codec_context
        codec.height, codec.width = (side + side % 2 for side in shape)
        codec.time_base = _TIME_BASE
        # The matrix is also the one that a player which ignores tags assumes for this size.
        is_hd = codec.width >= 1280 or codec.height > 576
        codec.colorspace, codec.color_range = _BT709 if is_hd else _BT601, 1
        codec.color_primaries = codec.color_trc = _BT709
        self._conversion: dict[str, Any] = dict(
            width=codec.width, height=codec.height, format="yuv420p"
        )
        self._conversion.update(
            dst_colorspace="ITU709" if is_hd else "ITU601", dst_color_range="MPEG"
        )
        self._last_pts, self._frame_duration = -1, round(1 / rate / _TIME_BASE)

    def write(self, image: np.ndarray, time: float) -> None:
        """Append a (height, width, 3) uint8 BGR image at `time` seconds."""
        if image.shape[0] % 2 or image.shape[1] % 2:  # H.264 needs even sides
            image = np.pad(
                image, [(0, image.shape[0] % 2), (0, image.shape[1] % 2), (0, 0)], "edge"
            )
        frame = self._create_frame(image, "bgr24").reformat(**self._conversion)
        self._last_pts = max(round(time / _TIME_BASE), self._last_pts + 1)
        frame.pts, frame.time_base = self._last_pts, _TIME_BASE
        self._mux(frame)

    def close(self) -> None:
        with self._container:
            self._mux(None)

    def _mux(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            # Without a duration, the last frame is not shown.
            packet.duration = packet.duration or self._frame_duration
            self._container.mux(packet)
