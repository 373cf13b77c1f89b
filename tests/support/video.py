"""Encodes small videos, and serves them over HTTP, HTTPS and RTSP on 127.0.0.1."""

import io
import re
import socket
import ssl
import struct
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import StreamRequestHandler

import av
import cv2
import numpy as np

TIMEOUT = 60  # seconds; bounds every wait and every endless response
JPEG = cv2.imencode(".jpg", np.zeros((64, 96, 3), np.uint8))[1].tobytes()


def wait_until(predicate, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.01)


def make_grey_images(count, shape=(64, 96)):
    """Return images whose grey level gives their index modulo 12; see `get_image_number`."""
    return [np.full((*shape, 3), 20 * (number % 12), np.uint8) for number in range(count)]


def get_image_number(image):
    return round(image.mean() / 20)


def encode_video(container_format, images, codec="h264", fps=25, first_pts=0, configure=None):
    """Return a video file's bytes. `configure` is called with the stream before encoding."""
    with av.open(file := io.BytesIO(), "w", format=container_format) as container:
        stream = container.add_stream(codec, Fraction(fps))
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        if configure:
            configure(stream)
        for pts, image in enumerate(images, first_pts):
            frame = av.VideoFrame.from_ndarray(image, "bgr24" if image.ndim == 3 else "gray16le")
            frame.pts = pts
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


@contextmanager
def run_server(handler_class, tls_context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        server.is_closing, server.requests = threading.Event(), []
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.is_closing.set()
            server.shutdown()


class RouteHandler(BaseHTTPRequestHandler):
    """Calls `server.routes[path]` with itself."""

    timeout = TIMEOUT

    def do_GET(self):
        self.server.requests.append(self.path)
        with suppress(OSError):
            self.server.routes[self.path](self)

    def send_headers(self, **headers):
        self.send_response(200)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def send_file(self, data, has_length=True, duration=0):
        """Send `data`, evenly over `duration` seconds."""
        self.send_headers(**dict(Content_Length=len(data)) if has_length else {})
        start, block_size = time.monotonic(), 188
        for offset in range(0, len(data), block_size):
            delay = start + duration * offset / len(data) - time.monotonic()
            if self.server.is_closing.wait(delay):
                return
            self.wfile.write(data[offset : offset + block_size])

    def send_mjpeg(self, frame_count=100 * TIMEOUT):
        self.send_headers(Content_Type="multipart/x-mixed-replace; boundary=frame")
        header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(JPEG)}\r\n\r\n"
        for _ in range(frame_count):
            self.wfile.write(header.encode() + JPEG + b"\r\n")
            if self.server.is_closing.wait(0.01):
                return

    def wait_for_shutdown(self):
        self.server.is_closing.wait(TIMEOUT)

    def log_message(self, *arguments):
        pass


def create_tls_context(directory, subject_alternative_name):
    """Return a server context, and the file of the new authority that signed its certificate."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
    for arguments in (
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
        f"-addext basicConstraints=CA:FALSE -addext subjectAltName={subject_alternative_name}",
    ):
        options = dict(cwd=directory, check=True, capture_output=True, timeout=TIMEOUT)
        subprocess.run((command + arguments).split(), **options)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "server.pem", directory / "server.key")
    return context, directory / "ca.pem"


class RtspHandler(StreamRequestHandler):
    """Serves MPEG-4 video over `server.transport` only.

    SETUP for the other transport gets the status `server.rejection_status`.
    """

    timeout = TIMEOUT

    def handle(self):
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as self.udp_socket:
            self.udp_socket.bind(("127.0.0.1", 0))
            while request := "".join(iter(lambda: self.rfile.readline().decode().strip(), "")):
                self.respond(request)
                if request.startswith("PLAY"):
                    return self.send_packets()

    def respond(self, request):
        status, headers, body = 200, ["Session: 1"], ""
        if request.startswith("DESCRIBE"):
            body = (
                "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=test\r\nc=IN IP4 127.0.0.1\r\nt=0 0\r\n"
                "m=video 0 RTP/AVP 96\r\na=rtpmap:96 MP4V-ES/90000\r\na=control:track\r\n"
            )
            headers = ["Content-Type: application/sdp", f"Content-Length: {len(body)}"]
        elif request.startswith("SETUP"):
            client_port = re.search(r"client_port=(\d+)", request)
            self.client_port = client_port and int(client_port[1])
            if bool(client_port) != (self.server.transport == "udp"):
                status = self.server.rejection_status
            if self.server.transport == "udp":
                port = self.udp_socket.getsockname()[1]
                transport = f"RTP/AVP;unicast;server_port={port}-{port + 1}"
            else:
                transport = "RTP/AVP/TCP;unicast;interleaved=0-1"
            headers.append(f"Transport: {transport}")
        lines = [f"RTSP/1.0 {status} Status", re.search(r"CSeq: \d+", request)[0], *headers]
        self.wfile.write("\r\n".join([*lines, "", body]).encode())

    def send_packets(self):
        payload = encode_video("m4v", [np.full((64, 96, 3), 100, np.uint8)], "mpeg4")
        for number in range(25 * TIMEOUT):
            packet = struct.pack(">BBHII", 0x80, 0x80 | 96, number, 3600 * number, 1) + payload
            if self.client_port:
                self.udp_socket.sendto(packet, ("127.0.0.1", self.client_port))
            else:
                self.wfile.write(b"$\0" + struct.pack(">H", len(packet)) + packet)
            if self.server.is_closing.wait(0.04):
                return
