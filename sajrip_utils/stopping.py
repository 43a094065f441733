"""Ctrl-C and SIGTERM, held back until the run can stop without loss."""

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack


class Stop:
    def __init__(self, is_saved: Callable[[], bool], cleanup: ExitStack) -> None:
        self.is_saved, self.signal = is_saved, 0
        if threading.current_thread() is threading.main_thread():  # a sweep tool may train in another, which gets no signals
            for number in (signal.SIGINT, signal.SIGTERM):
                cleanup.callback(signal.signal, number, signal.signal(number, self._on_signal))

    def _on_signal(self, number: int, frame: object) -> None:
        self.signal = number
        self.exit_if_asked()

    def exit_if_asked(self) -> None:
        if self.signal and self.is_saved():
            sys.exit(128 + self.signal)
