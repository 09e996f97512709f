"""Lets SIGTERM end a container's first process, which the kernel spares any signal that has no handler."""

import os
import signal


def exit_on_sigterm() -> None:
    """Call it before any slow import. A command that has work to wind up sets its own handler later."""
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, _frame: os._exit(128 + number))
