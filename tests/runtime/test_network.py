"""Files, live streams and stalled sources behind URLs, all served on 127.0.0.1."""

import shutil
import threading
from contextlib import closing
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.video import (
    JPEG,
    TIMEOUT,
    RouteHandler,
    RtspHandler,
    create_tls_context,
    encode_video,
    get_image_number,
    make_grey_images,
    run_server,
    wait_until,
)
from yolov10_runtime.media import connection, live
from yolov10_runtime.media.sources import iter_frames

requires_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")


@pytest.fixture(autouse=True)
def _configure_network(monkeypatch):
    monkeypatch.setattr(live, "RETRY_DELAYS", (0.01,) * 3)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")


@pytest.fixture
def server():
    with run_server(RouteHandler) as server:
        server.routes, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        yield server


def read_frames(inputs, max_count=500, stride=1):
    with closing(iter_frames(inputs, stride)) as frames:
        return list(islice(frames, max_count))


@pytest.mark.parametrize("has_length", [True, False])
@pytest.mark.parametrize(
    ("container_format", "codec"),
    [("mpegts", "h264"), ("h264", "h264"), ("mpeg", "mpeg2video"), ("flv", "h264")],
)
def test_a_file_without_a_duration_is_read_once(server, container_format, codec, has_length):
    data = encode_video(container_format, make_grey_images(50), codec)
    server.routes["/download"] = lambda request: request.send_file(data, has_length)
    frames = read_frames(f"{server.url}/download")
    assert [(frame.error, frame.timestamp) for frame in frames] == [(None, None)] * 50
    assert [get_image_number(frame.image) for frame in frames] == [n % 12 for n in range(50)]
    assert [frame.time for frame in frames] == pytest.approx(np.arange(50) / 25)
    assert [frame.index for frame in read_frames(f"{server.url}/download", stride=20)] == [
        0,
        20,
        40,
    ]


@pytest.mark.parametrize("has_length", [True, False])
@pytest.mark.parametrize("path", ["/snapshot", "/a.jpg", "/image.cgi?channel=1"])
def test_a_jpeg_is_read_once(server, path, has_length):
    server.routes[path] = lambda request: request.send_file(JPEG, has_length)
    (frame,) = read_frames(server.url + path)
    assert frame.image.shape == (64, 96, 3)


def test_a_download_at_real_time_is_read_once(server, monkeypatch):
    monkeypatch.setattr(connection, "PROBE_SECONDS", 0.2)
    monkeypatch.setattr(connection, "_MAX_LIVE_SPEED", float("inf"))
    monkeypatch.setattr(live, "MAX_PACED_LAG", TIMEOUT)
    data = encode_video("mpegts", make_grey_images(50))
    server.routes["/a.ts"] = lambda request: request.send_file(data, False, duration=2)
    frames = read_frames(f"{server.url}/a.ts")
    assert [get_image_number(frame.image) for frame in frames] == [n % 12 for n in range(50)]


def test_a_live_transport_stream_skips_frames_and_reconnects(server, monkeypatch):
    monkeypatch.setattr(connection, "PROBE_SECONDS", 0.2)
    monkeypatch.setattr(connection, "_MAX_LIVE_SPEED", float("inf"))
    monkeypatch.setattr(live, "MAX_PACED_LAG", 0)
    parts = [encode_video("mpegts", make_grey_images(75), first_pts=pts) for pts in (0, 100)]
    durations = [3, 0]
    server.routes["/live"] = lambda request: (
        request.send_file(parts.pop(0), False, durations.pop(0))
        if parts
        else request.send_error(503)
    )
    with closing(iter_frames(f"{server.url}/live")) as frames:
        first = next(frames)
        wait_until(lambda: len(server.requests) == 5)
        newest, last = frames
    assert first.timestamp and newest.index == 149 and newest.time >= 149 / 25 - 1e-6
    assert "after 3 tries" in str(last.error)


@pytest.mark.parametrize(
    ("speed", "burst_size", "expected"), [(1, 0, "PACED"), (1, 250, "PACED"), (3, 0, "FILE")]
)
def test_the_arrival_rate_distinguishes_a_long_download(speed, burst_size, expected, monkeypatch):
    times = (max(index - burst_size, 0) / 25 / speed for index in count())
    monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=times.__next__))
    packets = [SimpleNamespace(size=size, stream=None) for size in range(1000)]
    decoder = SimpleNamespace(stream=None, fps=25)
    source_type, actual = connection._probe_arrival_rate(iter(packets), decoder)
    assert source_type.name == expected and list(actual) == packets


def test_live_hls_yields_every_frame_of_a_segment(server, monkeypatch):
    monkeypatch.setattr(live, "MAX_PACED_LAG", TIMEOUT)
    data = encode_video("mpegts", make_grey_images(100))
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n1.ts\n"
    server.routes["/1.ts"] = lambda request: request.send_file(data)
    server.routes["/a.m3u8"] = lambda request: request.send_file(playlist)
    frames = read_frames(f"{server.url}/a.m3u8", 50)
    assert [frame.time for frame in frames] == pytest.approx(np.arange(50) / 25)
    assert all(frame.timestamp for frame in frames)


@pytest.mark.parametrize("is_silent_first", [True, False])
@pytest.mark.parametrize("sent_frame_count", [None, 0, 30])
def test_a_silent_stream_does_not_delay_another(
    server, monkeypatch, sent_frame_count, is_silent_first
):
    monkeypatch.setattr(live, "TIMEOUT", TIMEOUT)
    has_disconnected = threading.Event()

    def stall(request):
        if sent_frame_count is not None:
            request.send_mjpeg(sent_frame_count)
        request.wait_for_shutdown()
        has_disconnected.set()

    server.routes.update({"/silent": stall, "/healthy": RouteHandler.send_mjpeg})
    urls = [f"{server.url}/silent", f"{server.url}/healthy"]
    frames = read_frames(urls if is_silent_first else urls[::-1], 80)
    assert sum(frame.path == urls[1] for frame in frames) >= 50
    assert not has_disconnected.is_set() and sorted(server.requests) == ["/healthy", "/silent"]


def test_a_silent_stream_is_reported_after_the_timeout(server, monkeypatch):
    monkeypatch.setattr(live, "TIMEOUT", 0.2)
    server.routes["/silent"] = RouteHandler.wait_for_shutdown
    (frame,) = read_frames(f"{server.url}/silent")
    assert "/silent: cannot be opened (no data for 0.2 seconds)" in str(frame.error)


def test_files_keep_their_order_when_the_first_responds_last(server):
    def send_last(request):
        wait_until(lambda: len(server.requests) > 5)
        request.send_file(JPEG)

    server.routes = {f"/{n}": lambda request: request.send_file(JPEG) for n in range(40)}
    server.routes["/0"] = send_last
    urls = [server.url + path for path in server.routes]
    assert [frame.path for frame in read_frames(urls)] == urls


def test_urls_with_equal_names_have_distinct_stable_identifiers(server):
    server.routes = {f"/get?id={n}": lambda request: request.send_file(JPEG) for n in (1, 2)}
    first, second, repeated = read_frames([f"{server.url}/get?id={n}" for n in (1, 2, 1)])
    assert first.path == second.path == f"{server.url}/get"
    assert first.source_id == repeated.source_id != second.source_id


@requires_openssl
@pytest.mark.parametrize("path", ["/a.ts", "/a.m3u8"])
@pytest.mark.parametrize(
    ("host", "certificate_name", "is_trusted", "is_accepted"),
    [
        ("localhost", "DNS:localhost", True, True),
        ("127.0.0.1", "IP:127.0.0.1", True, True),
        ("localhost", "DNS:localhost", False, False),
        ("localhost", "DNS:other.invalid", True, False),
        ("127.0.0.1", "DNS:other.invalid", True, False),
    ],
)
def test_https_verifies_the_certificate(
    path, host, certificate_name, is_trusted, is_accepted, tmp_path, monkeypatch
):
    context, ca_file = create_tls_context(tmp_path, certificate_name)
    if is_trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
    data = encode_video("mpegts", make_grey_images(10))
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:0.4,\na.ts\n#EXT-X-ENDLIST\n"
    with run_server(RouteHandler, context) as server:
        server.routes = {
            "/a.ts": lambda request: request.send_file(data),
            "/a.m3u8": lambda request: request.send_file(playlist),
        }
        frames = read_frames(f"https://{host}:{server.server_port}{path}")
    if is_accepted:
        assert [frame.error for frame in frames] == [None] * 10
    else:
        assert "SSL_CERT_FILE" in str(frames[0].error) and not server.requests


@requires_openssl
@pytest.mark.parametrize("has_second_segment", [True, False])
def test_hls_over_https_follows_redirects_and_hides_credentials(
    has_second_segment, tmp_path, monkeypatch, capfd
):
    def redirect(request):
        request.send_response(302)
        request.send_header("Location", "/cdn/a.m3u8")
        request.end_headers()

    context, ca_file = create_tls_context(tmp_path, "IP:127.0.0.1")
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
    first, second = (encode_video("mpegts", make_grey_images(50), first_pts=n) for n in (10, 60))
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n1.ts\n#EXTINF:2,\n2.ts?SECRET\n"
    with run_server(RouteHandler, context) as server:
        server.routes = {
            "/a.m3u8": redirect,
            "/cdn/a.m3u8": lambda request: request.send_file(playlist + b"#EXT-X-ENDLIST\n"),
            "/cdn/1.ts": lambda request: request.send_file(first),
            "/cdn/2.ts?SECRET": lambda request: (
                request.send_file(second) if has_second_segment else request.send_error(404)
            ),
        }
        frames = read_frames(f"https://bob:SECRET@127.0.0.1:{server.server_port}/a.m3u8")
    errors = [frame.error for frame in frames if frame.error]
    if has_second_segment:
        assert (len(frames), errors) == (100, [])
    else:
        assert len(frames) > 40 and len(errors) == 1
    assert "SECRET" not in f"{errors}{capfd.readouterr()}"


@pytest.mark.parametrize(
    ("transport", "rejection_status"), [("tcp", 461), ("udp", 461), ("udp", 400), ("udp", 200)]
)
def test_rtsp_uses_the_transport_that_the_server_has(transport, rejection_status):
    with run_server(RtspHandler) as server:
        server.transport, server.rejection_status = transport, rejection_status
        frames = read_frames(f"rtsp://127.0.0.1:{server.server_port}/live", 3)
    assert [frame.error for frame in frames] == [None] * 3
    assert all(frame.timestamp and get_image_number(frame.image) == 5 for frame in frames)
