"""Lets a command handle any text under an ASCII locale."""

import os
import sys


def restart_if_ascii() -> None:
    """Restart Python in UTF-8 mode, which can be set only at its start. Tasks keep the given locale."""
    if sys.getfilesystemencoding() == "ascii":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
