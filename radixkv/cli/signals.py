"""Waits for the signal to stop."""

import os
import signal
from collections.abc import Callable


def catch_stop_signals() -> Callable[[], object]:
    """From now on SIGTERM and SIGINT end nothing but a call to the function returned."""
    # Any thread may get a signal. This wakes the main one, whichever does.
    signalled, wakeup = os.pipe2(os.O_CLOEXEC)
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    return lambda: os.read(signalled, 1)
