"""The host's side of the files through which it talks to a map's workers. Every call blocks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from arraynode.background import overlapped
from arraynode.core.jobs import Attempt, Outcome
from arraynode.storage.records.archive import Archive, numbers_in
from copilot import storage
from copilot.formats import layout, records
from copilot.formats.orders import Orders, WorkerReport, listed_reports, read_orders, read_report
from copilot.formats.records import ErrorRecord


class Mailbox:
    def __init__(self, prefix: str, uid: str) -> None:
        self._prefix, self._uid = prefix, uid
        self.is_on_disk = storage.is_local(prefix)
        self._archive: Archive | None = None

    @property
    def archive(self) -> Archive:
        self._archive = self._archive or Archive(self._prefix, self._uid, writable=True)
        return self._archive

    def close(self) -> None:
        if archive := self._archive:
            self._archive = None
            archive.close()

    def new_numbers(self, count: int) -> range:
        """Reserve numbers for workers. No number serves twice, as a scheduler may still list its old job."""
        url, first = layout.worker_count_url(self._prefix), 0
        with suppress(FileNotFoundError):
            first = int(storage.read_bytes(url))
        storage.write_bytes(url, b"%d" % (first + count))
        return range(first, first + count)

    def stored_orders(self) -> dict[int, Orders]:
        numbers = sorted(numbers_in(layout.orders_folder(self._prefix)))
        found = zip(numbers, overlapped(partial(read_orders, self._prefix, n) for n in numbers), strict=True)
        return {number: orders for number, orders in found if orders.uid == self._uid}

    def send(self, orders: Mapping[int, Orders]) -> None:
        urls = {layout.orders_url(self._prefix, number): each for number, each in orders.items()}
        list(overlapped(partial(storage.write_bytes, url, each.encode()) for url, each in urls.items()))

    def listing(self) -> dict[int, list[int]]:
        """Return the numbers of each worker's reports, ascending."""
        numbers = defaultdict(list)
        for worker, number in sorted(listed_reports(self._prefix)):
            numbers[worker].append(number)
        return numbers

    def fold(self, names: Sequence[tuple[int, int]]) -> list[WorkerReport | None]:
        """Read reports, and make their entries durable in the journal. A damaged report is None."""
        reports = list(overlapped(partial(self._read, *name) for name in names))
        if entries := [entry for report in filter(None, reports) for entry in report.entries]:
            self.archive.save_entries(entries)
            self.archive.sync()
        return reports

    def discard(self, names: Iterable[tuple[int, int]]) -> None:
        _remove(layout.report_url(self._prefix, *name) for name in names)

    def discard_drafts(self) -> None:
        """Remove the drafts that killed workers left on a disk. Call this only when no worker is left."""
        if self.is_on_disk:
            folder = layout.reports_folder(self._prefix)
            _remove(storage.join(folder, name) for name in storage.names_in(folder))

    def withdraw(self, workers: Iterable[int]) -> None:
        """Remove the workers' orders and endings. A worker that finds no orders ends at once."""
        _remove(url(self._prefix, n) for n in workers for url in (layout.orders_url, layout.ending_url))

    def record_ending(self, worker: int, attempt: Attempt, outcome: Outcome) -> None:
        """Give an attempt a record with the story of the job that it pays for."""
        story = ""
        with suppress(FileNotFoundError, ValueError):
            ending = records.decode(storage.read_bytes(layout.ending_url(self._prefix, worker)))
            story = ending.message if isinstance(ending, ErrorRecord) else ""
        record = ErrorRecord(outcome.verdict.value, outcome.cause, story)  # type: ignore[arg-type]
        records.write_record(self._prefix, *attempt, record, self._uid)

    def _read(self, worker: int, number: int) -> WorkerReport | None:
        with suppress(ValueError):
            if (report := read_report(self._prefix, worker, number)).uid == self._uid:
                return report
        return None


def _remove(urls: Iterable[str]) -> None:
    list(overlapped(partial(storage.remove_file, url) for url in urls))
