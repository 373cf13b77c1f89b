"""No credential in a URL reaches a name or a message."""

import random
import socket
from pathlib import Path

import pytest

from mmdet_yolov10.weights.hub import resolve_weights_file
from tests.support.video import RouteHandler, run_server
from yolov10_runtime.errors import ImageError, WeightsError
from yolov10_runtime.media.sources import list_files
from yolov10_runtime.media.urls import compute_source_id, redact_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://bob:pw@host/cam?account=me@example.org&sig=SECRET", "http://host/cam"),
        ("http://bob:pw@host/cam?account=me@example.org", "http://host/cam"),
        ("http://host:81/cam?sig=SECRET&account=me@example.org", "http://host:81/cam"),
        ("rtsp://host/user=bob&password=pw", "rtsp://host/***"),
        ("rtsp://host/live/user%3Dbob%26password%3Dpw", "rtsp://host/live/***"),
        ("http://host/cam;jsessionid=SECRET", "http://host/cam"),
        ("http://example.org/home/bob@example.org/a.mp4", "http://example.org/home/***"),
        ("http://bob:pw@host/home/bob/a.mp4", "http://host/home/***"),
        ("http://host/api/token/SECRET/a.mp4", "http://host/api/***"),
        ("rtmp://host/live/SECRET", "rtmp://host/live/***"),
        ("rtsps://[::1]:7441/a8Xk2Qp9Zt4Lm7Rw", "rtsps://[::1]:7441/***"),
        ("rtsp://me@example.org:pw@10.0.0.5/live", "rtsp://10.0.0.5/live"),
        ("rtsp://bob:pa/ss@camera/live", "rtsp://camera/live"),
        ("rtsp://bob:123/456@camera/live", "rtsp://***"),
        ("udp://@239.0.0.1:5000", "udp://239.0.0.1:5000"),
        ("https://example.org/2026/VID_20260101_120000.mp4", None),
        ("rtsp://10.0.0.5:554/Streaming/Channels/101", None),
    ],
)
def test_redaction_removes_credentials_only(url, expected):
    assert redact_url(url) == (expected or url)


def test_random_credentials_never_remain():
    rng = random.Random(0)

    def generate_secret(punctuation):  # Q and 7 occur nowhere else in the URLs
        return rng.choice("Q7") + "".join(rng.choices("QQ77" + punctuation, k=rng.randrange(8)))

    for _ in range(5000):
        user, password = generate_secret("._"), generate_secret("/?#@:&.%!")
        user_info = rng.choice(["", f"{user}@", f"{user}:{password}@", f"{user}@Q.Q:{password}@"])
        host = rng.choice(["camera", "camera:554", "example.org", "10.0.0.5", "[::1]:80"])
        prefix = rng.choice(["?", "#", ";", "/", "&"])
        parameters = f"{prefix}user={user}&sig={generate_secret('/?#@:&.=')}"
        url = f"rtsp://{user_info}{host}/live{rng.choice(['', parameters])}"
        assert not set(redact_url(url)) & set("Q7"), url


def test_source_identifiers_depend_on_the_whole_url():
    urls = [f"http://{user}@host/a?id={n}" for user in ("alice", "bob") for n in (1, 2)]
    assert len(set(map(compute_source_id, urls * 2))) == 4


@pytest.mark.parametrize("convert", [Path, " {}".format, "'{}'".format])
def test_a_malformed_url_is_not_reported_as_a_missing_file(convert):
    with pytest.raises(ImageError, match=r"^rtsp://host/live: a URL must be a str"):
        list_files(convert("rtsp://bob:SECRET@host/live?sig=SECRET"))


@pytest.mark.parametrize(
    "template",
    [
        "http://{}/a.pt?sig=SECRET",
        "http://{}/a.pt?sig=SECRET SECRET",
        "http://bob:SECRET@{}/a.pt",
        "rtsp://bob:SECRET@{}/a.pt",
    ],
)
def test_a_failed_download_of_weights_hides_credentials(template, tmp_path, monkeypatch):
    def resolve_loopback(host, port, *arguments):
        assert host == "127.0.0.1"
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    with run_server(RouteHandler) as server, pytest.raises(WeightsError, match=r"/a\.pt") as raised:
        server.routes = {"/a.pt?sig=SECRET": lambda request: request.send_error(404)}
        resolve_weights_file(template.format(f"127.0.0.1:{server.server_port}"))
    assert "SECRET" not in str(raised.value) and "bob" not in str(raised.value)
