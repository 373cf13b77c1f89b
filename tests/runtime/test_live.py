"""Live streams served on 127.0.0.1, and tracking through the predict command."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
import pytest
from PIL import Image

from mmdet_yolov10 import YOLOv10Inferencer
from tests.runtime.test_media import write_video
from tests.support.common import ROOT, run_command
from tests.support.video import encode_video, make_grey_images, wait_until
from yolov10_runtime import Prediction, TrackCounter
from yolov10_runtime.errors import ImageError
from yolov10_runtime.media import live
from yolov10_runtime.media.frame import Frame
from yolov10_runtime.media.images import read_image
from yolov10_runtime.media.sources import iter_frames
from yolov10_runtime.media.video import VideoWriter
from yolov10_runtime.tracking import Trackers

AUTHORIZATION = "Basic dXNlcjpzZWNyZXQ="  # user:secret


class CameraHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.headers.get("Authorization") != AUTHORIZATION:
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            return self.end_headers()
        if not (server.file or server.session_lengths):
            return self.send_error(503)
        self.send_response(200)
        if server.file:
            self.send_header("Content-Length", str(len(server.file)))
            self.end_headers()
            return self.wfile.write(server.file)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        with suppress(OSError):
            for _ in range(server.session_lengths.pop(0)):
                data = cv2.imencode(".jpg", np.zeros((64, 96, 3), np.uint8))[1].tobytes()
                header = (
                    f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(data)}\r\n\r\n"
                )
                self.wfile.write(header.encode() + data + b"\r\n")
                server.frames_sent += 1
                time.sleep(0.01)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def camera(monkeypatch):
    monkeypatch.setattr(live, "RETRY_DELAYS", (0.01,) * 3)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), CameraHandler) as server:
        server.file, server.session_lengths, server.frames_sent = None, [20_000], 0
        server.url = f"http://user:secret@127.0.0.1:{server.server_port}/cam?token=secret"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_slow_reader_gets_the_newest_frame(camera, learned):
    results, indices = YOLOv10Inferencer(learned.best).stream(camera.url), []
    for _ in range(5):
        indices.append(next(results).frame.index)
        sent_count = camera.frames_sent
        wait_until(
            lambda start=sent_count: camera.frames_sent >= start + 20
        )  # as a slow model would
    assert min(np.diff(indices)) >= 10
    results.close()
    for reader in (t for t in threading.enumerate() if isinstance(t, live._Reader)):
        reader.join(5)
        assert not reader.is_alive()


def test_a_dropped_stream_is_retried_up_to_a_limit(camera):
    camera.session_lengths = [60, 60]
    *frames, last = iter_frames(camera.url)
    assert frames[-1].index > 100 and "after 3 tries" in str(last.error)
    assert all(np.diff([frame.time for frame in frames]) >= 0)


def test_a_file_behind_a_url_gives_every_frame(camera, tmp_path):
    camera.file = write_video(tmp_path / "a.mkv", range(0, 2000, 40)).read_bytes()
    assert [frame.index for frame in iter_frames(camera.url)] == list(range(50))
    assert [frame.index for frame in iter_frames(tmp_path / "a.mkv", 20)] == [0, 20, 40]
    camera.file = cv2.imencode(".jpg", np.zeros((64, 96, 3), np.uint8))[1].tobytes()
    (frame,) = iter_frames(camera.url.replace("/cam", "/a.jpg"))
    assert frame.image.shape == (64, 96, 3)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rtsp://admin:p@ss/w#rd@host:554/live?x=1", "rtsp://host:554/live"),
        ("rtsp://host/user=admin_password=secret_channel=1", "rtsp://host/***"),
        ("http://host/video.cgi?user=a&pwd=se@cret", "http://host/video.cgi"),
        ("rtsp://admin:key=secret@host/live", "rtsp://host/live"),
        (0, "camera0"),
    ],
)
def test_public_names_contain_no_credentials(url, name):
    assert live.get_public_name(url) == name


def test_errors_name_the_source_without_its_password(
    camera, learned, tmp_path, capsys, monkeypatch
):
    wrong_url = camera.url.replace(":secret", ":secret2")
    assert run_command("predict", learned.best, wrong_url, "--out-dir", tmp_path) == 1
    error = capsys.readouterr().err
    assert "401" in error and "/cam" in error and "secret" not in error
    monkeypatch.setitem(live._CAMERA_INPUTS, sys.platform, ("v4l2", str(tmp_path / "video{}")))
    with pytest.raises(ImageError, match="camera3: cannot be opened"):
        YOLOv10Inferencer(learned.best)(3)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_show_without_a_display_gives_the_reason(learned, monkeypatch, capsys):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    assert run_command("predict", learned.best, "a.jpg", "--show") == 1
    assert "needs a display" in capsys.readouterr().err


def test_ctrl_c_leaves_complete_files(camera, learned, tmp_path):
    def get_result_size():
        return sum(path.stat().st_size for path in tmp_path.glob("preds/*"))

    command = [
        sys.executable,
        ROOT / "tools/predict.py",
        learned.best,
        camera.url,
        "--out-dir",
        tmp_path,
    ]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen(command, env=dict(os.environ, PYTHONPATH=str(ROOT)), **pipes) as process:
        try:
            wait_until(lambda: process.poll() is not None or get_result_size() >= 2000, timeout=120)
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=30)[0]
        finally:
            process.kill()  # or leaving the block would wait for it without a timeout
    (lines,), (video,) = tmp_path.glob("preds/*"), tmp_path.glob("vis/*")
    rows = [json.loads(line) for line in lines.read_text().splitlines()]
    assert [frame.error for frame in iter_frames(video)] == [None] * len(rows)
    assert process.returncode == 130 and abs(rows[-1]["timestamp"] - time.time()) < 60
    assert "secret" not in output + lines.read_text() + str(list(tmp_path.rglob("*")))


def test_the_command_writes_distinct_results_without_credentials(camera, learned, tmp_path, capfd):
    camera.file = write_video(tmp_path / "a.ts", range(0, 2000, 40)).read_bytes()
    base_url, out_dir = camera.url.partition("?")[0], tmp_path / "out"
    suffixes = ["?account=me@example.org&sig=secret1", "?sig=secret2", "/user=bob&password=secret"]
    for suffix in suffixes * 2:
        assert run_command("predict", learned.best, base_url + suffix, "--out-dir", out_dir) == 0
    results = [path.read_text() for path in out_dir.glob("preds/*.jsonl")]
    assert [len(text.splitlines()) for text in results] == [50] * 3
    names = [str(path.relative_to(out_dir)) for path in out_dir.rglob("*")]
    assert not re.search("secret|user|bob|example", f"{names}{results}{capfd.readouterr()}")


def test_the_command_reads_every_kind_of_sequence(learned, tmp_path, capsys):
    pytest.importorskip("trackers")
    (inputs := tmp_path / "inputs").mkdir()
    pages = [Image.new("RGB", size) for size in ((96, 64), (51, 75), (96, 64))]
    pages[0].save(inputs / "pages.tif", save_all=True, append_images=pages[1:])
    (inputs / "raw.hevc").write_bytes(encode_video("hevc", make_grey_images(5), "hevc"))
    (inputs / "unknown.avi").write_bytes(b"RIFF")
    for number in (1, 2, 10):
        pages[0].save(inputs / f"{number}.png")
    flags = ["--track", "--save-txt", "--out-dir", tmp_path / "out"]
    assert run_command("predict", learned.best, *sorted(inputs.iterdir()), *flags) == 1
    output = capsys.readouterr()
    assert "Results for 11 images" in output.out and "unknown.avi" in output.err
    for name, frame_count in dict(pages=3, raw=5).items():
        assert len((tmp_path / f"out/preds/{name}.jsonl").read_text().splitlines()) == frame_count
        assert len(list(iter_frames(tmp_path / f"out/vis/{name}.mp4"))) == frame_count


def test_low_scores_continue_a_track_and_sources_are_tracked_separately():
    pytest.importorskip("trackers")
    trackers, counter, ids = Trackers(0.2, None), TrackCounter("ab", (50, 100, 50, 0)), {}
    for frame_index, score in enumerate([0.4, 0.4, 0.1, 0.4, 0.4, 0.4, 0.4, 0.4]):
        for take, x in (("east", 20 + 5 * frame_index), ("west", 55 - 5 * frame_index)):
            boxes = np.array([[x, 10, x + 30, 40], [200, 0, 220, 20]], np.float32)
            labels, frame = (
                np.array([frame_index == 3, 0], int),
                Frame(index=frame_index, time=frame_index / 30, take=take),
            )
            prediction = trackers.update(
                Prediction(boxes, np.array([score, 0.1]), labels, (99, 300), frame)
            )
            counter.update(prediction)
            ids.setdefault(take, []).append(prediction.track_ids.tolist())
    assert ids == dict.fromkeys(("east", "west"), [[-1]] + [[1]] * 7)
    assert counter.objects == {"a": 2}
    assert counter.crossings == {"left to right": {"a": 1}, "right to left": {"a": 1}}


def test_the_command_tracks_and_counts(learned, tmp_path, capsys):
    pytest.importorskip("trackers")
    image = read_image(learned.work_dir.parent / "data/val2017/000001.jpg")[0]
    video = VideoWriter(tmp_path / "clip.mp4", (64, 192), 30)
    for frame_index in range(32):  # the shapes move right, across x=96
        frame = np.pad(
            image, ((0, 0), (3 * frame_index, 96 - 3 * frame_index), (0, 0)), constant_values=114
        )
        video.write(frame, frame_index / 30)
    video.close()
    count = len(next(YOLOv10Inferencer(learned.best).stream(image)).scores)
    flags = ["--imgsz", 192, "--line", "96,64,96,0", "--out-dir", tmp_path]
    assert run_command("predict", learned.best, tmp_path / "clip.mp4", *flags) == 0
    totals = {
        line.partition(":")[0]: sum(int(word) for word in line.split() if word.isdigit())
        for line in capsys.readouterr().out.splitlines()
    }
    assert totals["Distinct objects"] == totals["Crossings left to right"] == count
    assert totals["Crossings right to left"] == 0
    last = json.loads((tmp_path / "preds/clip.jsonl").read_text().splitlines()[-1])
    rows = np.loadtxt(tmp_path / "mot/clip.txt", delimiter=",")
    rows = rows[rows[:, 0] == 32]
    assert rows[:, 1].tolist() == [number for number in last["track_ids"] if number > 0]
    assert rows[0, 2:4] + rows[0, 4:6] == pytest.approx(last["bboxes"][0][2:], abs=0.02)
