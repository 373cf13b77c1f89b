"""Handles Ctrl-C and SIGTERM so that no result is left half written."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class InterruptHandler:
    """A context manager in which SIGINT and SIGTERM raise KeyboardInterrupt, unless deferred.

    Attributes:
        is_interrupted: whether either signal has arrived.
    """

    is_interrupted = _is_deferred = False

    def __enter__(self) -> "InterruptHandler":
        is_main = threading.current_thread() is threading.main_thread()
        signals = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        self._previous_handlers = {s: signal.signal(s, self._handle_signal) for s in signals}
        return self

    def __exit__(self, *exception: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def _handle_signal(self, *_: object) -> None:
        self.is_interrupted = True
        if not self._is_deferred:
            raise KeyboardInterrupt

    @contextmanager
    def defer_interrupts(self) -> Iterator[None]:
        """Delays the KeyboardInterrupt until the block ends."""
        self._is_deferred = True
        yield
        self._is_deferred = False
        if self.is_interrupted:
            raise KeyboardInterrupt
