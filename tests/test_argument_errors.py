"""Errors of the argument parser."""

import pytest

from yolov10_runtime.cli.command import main


@pytest.mark.parametrize("flag", ["--no-such-flag", "--vid-stride", "--backend"])
def test_a_misplaced_url_is_quoted_without_credentials(flag, capsys):
    with pytest.raises(SystemExit):
        main(["predict", "best.pth", "a.mp4", flag, "rtsp://bob:SECRET@127.0.0.1/live?sig=SECRET"])
    message = capsys.readouterr().err
    assert "rtsp://127.0.0.1/live" in message and "SECRET" not in message and "bob" not in message
