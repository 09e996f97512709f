"""The `arraynode` command as a call. Only `start` makes a process."""

import io
import signal
import subprocess
import sys

import pytest

from arraynode.cli import main
from tests.cli.shell import Shell

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE)


class InProcess(Shell):
    def __init__(self, cwd, capfd):
        super().__init__(cwd)
        self._capfd = capfd

    def __call__(self, flags, *command, code=0, cwd=None, input=""):
        handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        self._capfd.readouterr()
        try:
            with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:  # noqa: PT012
                patch.chdir(cwd or self.cwd)
                patch.setattr(
                    sys, "argv", ["arraynode", *flags.split(), *(["--", *command] if command else [])]
                )
                patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(input.encode())))
                main()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        done = subprocess.CompletedProcess(flags, ending.value.code or 0, *self._capfd.readouterr())
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == code, done.stderr
        return done
