"""Sends yolov10_runtime's log records to MMEngine's logger."""

import logging


class _ForwardingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from mmengine.logging import print_log

        print_log(record.getMessage(), "current", record.levelno)


def install() -> None:
    """Adds the forwarding handler, unless the application has configured that logger."""
    logger = logging.getLogger("yolov10_runtime")
    if not logger.handlers:
        logger.addHandler(_ForwardingHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False
