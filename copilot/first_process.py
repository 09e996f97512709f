"""Lets SIGTERM end a container's first process, which the kernel spares any signal that has no handler."""

import os
import signal


def exit_on_sigterm() -> None:
    """Make SIGTERM end process 1. Call this before slow imports; a command may set its own handler later."""
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, _frame: os._exit(128 + number))
