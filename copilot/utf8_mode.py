"""Lets a command handle any text under an ASCII locale."""

import os
import sys


def restart_if_ascii() -> None:
    """Python fixes the encoding of paths and arguments as it starts. Tasks keep the locale that was given."""
    if sys.getfilesystemencoding() == "ascii":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
