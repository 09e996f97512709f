"""A local worker: a process that runs its host's lots, each on a thread. Its stdin is a socket to the host.

When the host hangs up, as it does by dying, the worker kills all its descendants and exits.
"""

import errno
import io
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
import traceback
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn

from copilot.job import reaper
from copilot.job.lot_slot import LONG_LOT_SECONDS, LotRun, LotWorkplace
from copilot.job.lots import (
    Lot,
    LotNews,
    LotOrder,
    MemoryAnswer,
    MemoryCall,
    SiteClosed,
    SiteOpened,
    SiteRules,
    Wire,
    WorkerReady,
)
from copilot.limits.capacity import is_shortage
from copilot.storage import remote


def serve(mark: str, descriptor_limit: int) -> NoReturn:
    """Be a worker until the host hangs up. Tasks inherit the limit on descriptors, so it is the user's."""
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (descriptor_limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    reaper.adopt_orphans()
    # A signal that is meant for the whole run must leave this process to clean up. A handler, unlike SIG_IGN,
    # is not passed on to the tasks. Under nohup, SIGHUP stays ignored.
    for number in reaper.STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    exit_code = 1
    try:
        _LotWorker(mark).serve()
    except EOFError:
        exit_code = 0
    except Exception:
        traceback.print_exc()
    finally:
        reaper.end_descendants(mark)
        os._exit(exit_code)


class _LotWorker:
    def __init__(self, mark: str) -> None:
        self._mark = mark
        self._wire, self._sending = Wire(socket.socket(fileno=sys.stdin.fileno())), threading.Lock()
        self._sites: dict[int, SiteOpened] = {}
        self._rules: dict[int, SiteRules] = {}
        self._places: dict[int, LotWorkplace] = {}
        self._runs: dict[int, LotRun] = {}
        self._to_run: SimpleQueue[LotRun] = SimpleQueue()
        self._threads = 0
        self._memory = remote.BORROWED["memory"] = _HostsMemory(self)

    def send(self, message: object) -> None:
        with self._sending:
            self._wire.send(message)

    def serve(self) -> NoReturn:
        self.send(WorkerReady())
        next_look = next_reaping = 0.0
        while True:
            seconds = LONG_LOT_SECONDS / 2 if self._runs else reaper.REAP_SECONDS
            if select.select([self._wire.socket], [], [], seconds)[0]:
                for message in self._wire.receive():
                    self._take(message)
            if (now := time.monotonic()) >= next_look:
                next_look = now + LONG_LOT_SECONDS / 4
                for run in list(self._runs.values()):
                    run.stop_if_lapsed()
                    run.report_if_long(now)
            if now >= next_reaping:
                next_reaping = now + reaper.REAP_SECONDS
                reaper.reap_orphans()

    def _take(self, message: object) -> None:
        match message:
            case Lot():
                self._begin(message)
            case LotOrder(lot, verb) if run := self._runs.get(lot):
                run.obey(verb)
            case SiteOpened():
                self._sites[message.key] = message
            case SiteRules(key):
                self._rules[key] = message
                if place := self._places.get(key):
                    place.rules = message
                    for run in list(self._runs.values()):
                        run.wake()
            case SiteClosed(key):
                for known in (self._sites, self._rules, self._places):
                    known.pop(key, None)
            case MemoryAnswer():
                self._memory.answers.put(message)

    def _begin(self, lot: Lot) -> None:
        try:
            if self._threads <= len(self._runs):
                self._add_thread()
            run = self._runs[lot.number] = LotRun(lot, self._place(lot.site), self.send)
        except OSError as error:
            news = LotNews(lot.number, given_back=len(lot.attempts), is_last=True)
            gives_way = is_shortage(error) and not lot.is_alone
            self.send(news._replace(was_short=True) if gives_way else news._replace(error=error))
        else:
            self._to_run.put(run)

    def _place(self, key: int) -> LotWorkplace:
        if key not in self._places:
            site = self._sites[key]
            # Tasks and logins to storage get the environment that the host has now.
            for name in os.environ.keys() - site.hosts_env.keys():
                del os.environ[name]
            os.environ.update(site.hosts_env)
            self._places[key] = LotWorkplace(site, self._mark)
            self._places[key].rules = self._rules[key]
        return self._places[key]

    def _add_thread(self) -> None:
        try:
            threading.Thread(target=self._run_lots, name="arraynode-slot", daemon=True).start()
        except RuntimeError as error:
            raise OSError(errno.EAGAIN, str(error)) from error
        self._threads += 1

    def _run_lots(self) -> NoReturn:
        while True:
            run = self._to_run.get()
            error = run.run()
            # The host may answer the last news with a new lot at once, which this thread is to run.
            del self._runs[run.lot.number]
            run.finish(error)


class _HostsMemory:
    """Stands in for fsspec's memory:// file system, and has the host make each call."""

    def __init__(self, worker: _LotWorker) -> None:
        self._worker, self._calling = worker, threading.Lock()
        self.answers: SimpleQueue[MemoryAnswer] = SimpleQueue()

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def open(self, path: str, _mode: str) -> io.BytesIO:
        file: Any = io.BytesIO(data := self._call("cat_file", path))
        file.size = len(data)
        return file  # type: ignore[no-any-return]

    def _call(self, method: str, *arguments: object, **keywords: object) -> Any:
        with self._calling:
            self._worker.send(MemoryCall(method, arguments, keywords))
            result, error = self.answers.get()
        if error:
            raise error
        return result
