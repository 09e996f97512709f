"""The copilot's end of the three named pipes that it shares with one wrapper.

    orders     to the wrapper: `hello`, then `run FOLDER` for each attempt, then `done`
    reports    from it: `hello`, then `exited`, `not-found`, `out-of-memory` or `still-writing` with each exit
               status. `lingers` comes before that if the wrapper waits for what the task left running
    lifeline   to it: a line, or the end of the pipe, tells it to stop its task

A pipe ends when its writer dies, so each side learns of the other's death at once. A pipe whose writer
has not come yet looks the same, so each leaves a mark on arrival. Whoever finds no mark waits for `hello`.
"""

import asyncio
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from attrs import frozen

from copilot.pod.plan import PodPlan

_REPORT = re.compile(rb"(exited|not-found|out-of-memory|still-writing|lingers) ([0-9]{1,3})")


@frozen
class Report:
    container: str
    how: str
    code: int


class Channel:
    """Opens in a running event loop, and stays open as long as the process."""

    def __init__(self, plan: PodPlan, container: str, on_report: Callable[[Report], None]) -> None:
        self._container, self._on_report = container, on_report
        folder, loop = Path(plan.folder, "containers", container), asyncio.get_running_loop()
        self.gone: asyncio.Future[str] = loop.create_future()
        """Says what became of the wrapper."""
        self.came, self.busy = asyncio.Event(), False
        self._orders = os.open(folder / "orders", os.O_RDWR)
        self._lifeline = os.open(folder / "lifeline", os.O_RDWR)
        self._incoming = os.open(folder / "reports", os.O_RDONLY | os.O_NONBLOCK)
        (folder / "copilot-came").touch()
        self._send("hello")
        self._deadline = loop.call_later(plan.start_seconds, self._end, "did not start")
        loop.add_reader(self._incoming, self._receive)
        if (folder / "wrapper-came").exists():
            self._receive()

    def order(self, folder: str) -> None:
        """Have the wrapper run the attempt that is in this folder."""
        self.busy = True
        self._send(f"run {folder}")

    def dismiss(self) -> None:
        """Tell the wrapper to exit, and to stop the command that it may be running."""
        self._send("done")
        if self.busy:
            os.write(self._lifeline, b"stop\n")

    def _send(self, order: str) -> None:
        os.write(self._orders, os.fsencode(order) + b"\n")

    def _receive(self) -> None:
        self.came.set()
        self._deadline.cancel()
        # A line is one short write, so it never arrives in parts.
        with suppress(BlockingIOError):
            while data := os.read(self._incoming, 4096):
                for line in data.splitlines():
                    if report := _REPORT.fullmatch(line):
                        self.busy = report[1] == b"lingers"
                        self._on_report(Report(self._container, report[1].decode(), int(report[2])))
                    elif line != b"hello":
                        self._end("sent a report that cannot be read")
                        return
            self._end("ended early")

    def _end(self, fate: str) -> None:
        asyncio.get_running_loop().remove_reader(self._incoming)
        if not self.gone.done():
            self.gone.set_result(f"the container {self._container!r} {fate}")
