"""Fetches HLS playlists and segments for FFmpeg, which does not pass `ca_file` on to them."""

import base64
import errno
import ssl
from functools import partial
from http.client import HTTPException
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import Request, urlopen


class _Response:
    """A non-seekable file object whose errors do not contain the URL."""

    def __init__(self, response: Any) -> None:
        self._response = response

    def read(self, size: int) -> bytes:
        try:
            return self._response.read1(size)
        except (OSError, HTTPException):  # the demuxer reports the truncated segment
            return b""

    def close(self) -> None:
        self._response.close()


def open_hls(url: str, ca_file: str, options: dict[str, str], timeout: float) -> Any:
    """Return an open `av` container for an HLS playlist without AES encryption.

    Args:
        ca_file: the certificate authorities that every server is verified against.
        options: FFmpeg's demuxer options.
        timeout: seconds without data after which a request fails.
    """
    import av

    context = ssl.create_default_context(cafile=ca_file)
    # As in FFmpeg, the chain and host name are verified, but keyUsage extensions are optional.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    fetch = partial(urlopen, timeout=timeout, context=context)

    def open_resource(resource_url: str, flags: int, resource_options: dict) -> _Response:
        try:
            return _Response(fetch(_build_request(resource_url, resource_options)))
        except (OSError, ValueError, HTTPException):  # its text may contain the URL
            raise av.ExitError(errno.EIO, "cannot fetch a playlist or segment") from None

    with fetch(request := _build_request(url, {})) as response:
        # Relative URLs are based on the playlist's location after redirects.
        url = url if response.url == request.full_url else response.url
    options = dict(options, http_persistent="0")
    return av.open(url, format="hls", options=options, timeout=timeout, io_open=open_resource)


def _build_request(url: str, options: dict) -> Request:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https"):
        raise ValueError(f"unsupported scheme {parts.scheme!r}")
    user_info, _, host = parts.netloc.rpartition("@")
    request = Request(parts._replace(netloc=host).geturl())
    if user_info:
        token = base64.b64encode(unquote(user_info).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    if "end_offset" in options:  # EXT-X-BYTERANGE
        request.add_header("Range", f"bytes={options['offset']}-{int(options['end_offset']) - 1}")
    return request
