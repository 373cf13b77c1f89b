"""Opens cameras and URLs, and distinguishes live sources from files behind a URL."""

import errno
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from http.client import HTTPException
from typing import Any

from ..errors import ImageError
from .hls import open_hls
from .video import VideoDecoder

_PROTOCOLS = "http,https,tls,tcp,udp,rtp,rtsp,rtsps,srtp,rtmp,rtmps,srt,crypto,httpproxy"
_ANALYZE_DURATION = "500000"  # microseconds
_CERTIFICATE_HINT = "; for a private certificate authority, set SSL_CERT_FILE"
_BYTE_STREAM_SCHEMES = ("http", "https", "tcp", "tls")
_PLACEHOLDER_SIZE = 2**31 - 1  # live servers send a Content-Length of this or more
PROBE_SECONDS = 2.0
_MAX_PROBE_BYTES = 64 * 2**20
_MAX_LIVE_SPEED = 2.0  # seconds of video per second


class SourceType(Enum):
    FILE = auto()
    LIVE = auto()
    PACED = auto()  # of unknown length, at real time on average: live, or a slow download


def open_url(url: str, name: str, timeout: float) -> Any:
    """Return an open `av` container with a video stream, or raise ImageError for `name`."""
    import av
    import certifi

    # The GnuTLS in PyAV's wheels looks for certificates where its build machine had them.
    ca_file = ssl.get_default_verify_paths().cafile or certifi.where()
    options = dict(protocol_whitelist=_PROTOCOLS, tls_verify="1", ca_file=ca_file)
    options.update(analyzeduration=_ANALYZE_DURATION, rtsp_transport="tcp")
    scheme, separator, remainder = url.partition("://")
    scheme = scheme.lower()
    url = scheme + separator + remainder

    def open_container() -> Any:
        try:
            return av.open(url, options=options, timeout=timeout)
        except (av.ExitError, av.HTTPUnauthorizedError):  # a retry would wait, or lock an account
            raise
        except av.FFmpegError as error:
            if scheme == "rtsp":  # servers reject TCP in several ways; FFmpeg retries only one
                udp_options = dict(options, rtsp_transport="udp+udp_multicast")
                return av.open(url, options=udp_options, timeout=timeout)
            if scheme in ("http", "https") and isinstance(error, av.InvalidDataError):
                with suppress(av.FFmpegError, OSError, ValueError, HTTPException):
                    return open_hls(url, ca_file, options, timeout)
            raise

    is_tls = scheme in ("https", "rtsps", "rtmps", "tls")
    return _open_video(open_container, name, timeout, _CERTIFICATE_HINT if is_tls else "")


def open_camera(device: str, input_format: str, name: str, timeout: float) -> Any:
    """Return an open `av` container for a capture device, or raise ImageError for `name`."""
    import av

    options = dict(fflags="nobuffer", analyzeduration=_ANALYZE_DURATION)
    options.update(dict(framerate="30") if input_format == "avfoundation" else {})
    open_container = partial(av.open, device, format=input_format, options=options, timeout=timeout)
    return _open_video(open_container, name, timeout, "")


def _open_video(
    open_container: Callable[[], Any], name: str, timeout: float, io_error_hint: str
) -> Any:
    import av

    try:
        container = open_container()
    except av.ExitError:
        reason = f"no data for {timeout:g} seconds"
    except (av.FFmpegError, ValueError) as error:  # its text contains the whole URL
        reason = getattr(error, "strerror", None) or "not supported here"
        reason += io_error_hint if getattr(error, "errno", None) == errno.EIO else ""
    else:
        if container.streams.video:
            return container
        container.close()
        reason = "no video stream"
    # Raised outside the handler, so that the URL is not in the exception's context either.
    raise ImageError(f"{name}: cannot be opened ({reason})")


def demux_until_closed(container: Any) -> Iterator[Any]:
    """Yield the container's packets. Without a stated length, closing is a normal end."""
    try:
        yield from container.demux()
    except OSError as error:  # FFmpeg reports the end of such an HTTP response as EIO
        if error.errno != errno.EIO or container.size:
            raise


def probe_source(
    source: str | int, container: Any, decoder: VideoDecoder
) -> tuple[SourceType, Iterator[Any]]:
    """Return the source's type and all of its packets, including any that the probe consumed."""
    packets, format_name = demux_until_closed(container), container.format.name
    if container.duration:
        return SourceType.FILE, packets
    if str(source).partition("://")[0].lower() not in _BYTE_STREAM_SCHEMES:
        return SourceType.LIVE, packets
    if format_name in ("hls", "dash"):  # of a segment's burst, few frames would be the newest
        return SourceType.PACED, packets
    if format_name != "sdp" and 0 < (container.size or 0) < _PLACEHOLDER_SIZE:
        return SourceType.FILE, packets
    if format_name in ("mpjpeg", "sdp"):
        return SourceType.LIVE, packets
    return _probe_arrival_rate(packets, decoder)


def _probe_arrival_rate(
    packets: Iterator[Any], decoder: VideoDecoder
) -> tuple[SourceType, Iterator[Any]]:
    """A file ends or outruns real time, which a live source does only in its initial burst."""
    import av

    buffered: deque[Any] = deque()
    failure: Exception | None = None

    def iter_packets() -> Iterator[Any]:
        while buffered:
            yield buffered.popleft()
        if failure:
            raise failure
        yield from packets

    start, byte_count, frame_count = time.monotonic(), 0, 0
    try:
        for packet in packets:
            buffered.append(packet)
            elapsed, byte_count = time.monotonic() - start, byte_count + packet.size
            if byte_count > _MAX_PROBE_BYTES:
                break
            frame_count += packet.stream is decoder.stream and elapsed > PROBE_SECONDS / 2
            if elapsed > PROBE_SECONDS:
                # One frame is allowed for, as a slow source has less than one in the interval.
                speed = (frame_count - 1) / decoder.fps / (elapsed - PROBE_SECONDS / 2)
                is_file = speed > _MAX_LIVE_SPEED
                return SourceType.FILE if is_file else SourceType.PACED, iter_packets()
    except av.FFmpegError as error:  # a timeout or a reset: worth reconnecting
        failure = error
        return SourceType.PACED, iter_packets()
    return SourceType.FILE, iter_packets()
