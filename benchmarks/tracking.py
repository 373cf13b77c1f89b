"""Compares tracking with Ultralytics' `track` at their defaults, and measures live stream lag.

    python benchmarks/tracking.py street.mp4 cars.txt yolov10n.pt

cars.txt holds the ground-truth tracks of the class `car`, in MOT format.
"""

import argparse
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import psutil
from harness import WorkerProcess, import_ultralytics, print_header, print_row

CAR = 2


def build_plugin_job(weights: str, video: str) -> Callable:
    from yolov10_runtime import YOLOv10Inferencer

    inferencer = YOLOv10Inferencer(weights, classes=[CAR])
    return lambda: [(r.track_ids, r.bboxes) for r in inferencer.stream(video, track=True)]


def build_ultralytics_job(weights: str, video: str) -> Callable:
    model = import_ultralytics().YOLO(weights)
    options = dict(stream=True, nms=False, classes=[CAR], verbose=False, device="cpu")

    def run() -> list:
        boxes = (result.boxes for result in model.track(video, **options))
        return [([] if b.id is None else b.id.int().numpy(), b.xyxy.numpy()) for b in boxes]

    return run


def compute_hota(frames: list, ground_truth: str) -> float:
    from trackers.eval import evaluate_mot_sequence

    lines = (
        f"{index},{track_id},{x1},{y1},{x2 - x1},{y2 - y1},1,-1,-1,-1\n"
        for index, frame in enumerate(frames, 1)
        for track_id, (x1, y1, x2, y2) in zip(*frame)
        if track_id >= 0
    )
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "tracks.txt")).write_text("".join(lines))
        return 100 * evaluate_mot_sequence(ground_truth, path, ["HOTA"]).HOTA.HOTA


def measure_lag(weights: str, frames: int, interval: float = 0.008) -> None:
    """Serves MJPEG on the loopback to a model that is made five times slower than the stream."""
    from yolov10_runtime import YOLOv10Inferencer

    send_times, data = [], cv2.imencode(".jpg", np.zeros((240, 320, 3), np.uint8))[1].tobytes()

    class CameraHandler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            content_type = "multipart/x-mixed-replace; boundary=f"
            self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Type: {content_type}\r\n\r\n".encode())
            header = f"--f\r\nContent-Type: image/jpeg\r\nContent-Length: {len(data)}\r\n\r\n"
            with suppress(OSError):
                while True:
                    send_times.append(time.perf_counter())
                    self.wfile.write(header.encode() + data + b"\r\n")
                    time.sleep(
                        max(send_times[0] + len(send_times) * interval - time.perf_counter(), 0)
                    )

    inferencer, lags, memory = YOLOv10Inferencer(weights, imgsz=160), [], {}
    detect = inferencer.backend.detect

    def detect_slowly(*arguments: object) -> object:
        start, prediction = time.perf_counter(), detect(*arguments)
        time.sleep(max(start + 5 * interval - time.perf_counter(), 0))
        return prediction

    inferencer.backend.detect = detect_slowly
    with ThreadingHTTPServer(("127.0.0.1", 0), CameraHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for prediction in inferencer.stream(f"http://127.0.0.1:{server.server_port}/", track=True):
            lags.append((time.perf_counter() - send_times[prediction.frame.index]) / (5 * interval))
            memory[prediction.frame.index * 10 // frames] = psutil.Process().memory_info().rss >> 20
            if prediction.frame.index >= frames:
                break
    print_header("Frames", "Median lag, in inferences", "Worst", "MB after a fifth", "At the end")
    print_row(frames, float(np.median(lags)), max(lags[5:]), memory[1], memory[10])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("video", "ground_truth", "weights"):
        parser.add_argument(name)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--live-frames", type=int, default=10_000)
    args = parser.parse_args()
    with WorkerProcess() as first, WorkerProcess() as second:
        workers = [
            s.start(job, args.weights, args.video)
            for s, job in ((first, build_plugin_job), (second, build_ultralytics_job))
        ]
        rounds = [[worker.time() for worker in workers] for _ in range(args.rounds)]
    print_header("Implementation", "HOTA", "Frames per second")
    for name, results in zip(("Plugin", "Ultralytics"), zip(*rounds)):
        frames = results[0][1]
        rate = len(frames) / min(seconds for seconds, _ in results)
        print_row(name, compute_hota(frames, args.ground_truth), rate)
    if args.live_frames:
        measure_lag(args.weights, args.live_frames)


if __name__ == "__main__":
    main()
