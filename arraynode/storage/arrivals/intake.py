"""Brings a running map the items that were not known when it began, and tells each round of them.

First the map grows: by the rows of a stream once they are stored, or with its upstream. Then the due items of
a saved status are made ready: a chained item gets its row once its own upstream item has succeeded, and each
item is looked up.
"""

from functools import partial
from itertools import compress, islice

from attrs import evolve

from arraynode.background import InBackground
from arraynode.core.intake import Intake
from arraynode.core.selection import Selection
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.storage.arrivals.chain import Chain
from arraynode.storage.arrivals.stream import RowStream
from arraynode.storage.cache.lookup import has_used_cache
from arraynode.storage.inputs.staging import RowWriter
from arraynode.storage.lookup import LookUp
from arraynode.storage.prefix.owner import check_owner, own_table
from arraynode.storage.repeated import RepeatedWork
from arraynode.storage.scan import Scan
from arraynode.storage.surroundings import Surroundings

_ITEMS_AT_ONCE = 4096


class Arrivals:
    """The intake of one open or chained map. All its work can be repeated, so a new host just starts over."""

    def __init__(self, stream: RowStream, surroundings: Surroundings, submit: InBackground) -> None:
        self._stream, self._surroundings = stream, surroundings
        self._work, self._scan = RepeatedWork(submit), Scan()
        self._made_ready = Intake(ready=0)
        self._chain: Chain | None = None
        """The last chain, held so that the upstream maps' store need not read their items again."""
        self._looked_up = 0
        """The index below which a look-up may have left a hit that no status shows."""

    def pause(self) -> None:
        self._stream.pause()
        self._scan.stopped, self._chain = True, None
        self._work.begin(None)

    def advance(self, spec: ArraySpec, status: Status, look_up: LookUp, now: float) -> Intake:
        """Start the work that a saved, RUNNING status calls for, and say what has arrived."""
        work, chain, growth = self._work, None, Intake()
        if work.begin(status.generation):
            self._scan, self._made_ready = Scan(), Intake(ready=0)
        if (writer := work.once(partial(self._open, spec, status, look_up), now)) is None:
            return Intake(ready=0, error=work.error, waiting=work.waiting)
        self._take_result(status)
        if spec.upstreams:
            try:
                chain = self._chain = Chain(spec, status.size)
            except ValueError as refusal:
                return evolve(self._made_ready, error=str(refusal))
            growth = chain.growth()
        elif status.open:
            growth = self._stream.advance(spec, status, writer, now)
        if not (chain or spec.cache or look_up.is_needed_by_each_item or self._looked_up or work.is_running):
            return growth

        made = self._made_ready
        if not (work.is_running or made.error):
            decided = chain.decided(made.awaited) if chain else made.awaited
            if due := list(islice(decided, _ITEMS_AT_ONCE)):
                work.start(
                    partial(self._make_ready, spec, status, writer, chain, due, look_up, self._scan), now
                )
        # The rows that were taken must finish, so the source's error is told only once all are ready.
        has_all = not made.awaited and status.size >= growth.size
        error = work.error or made.error or (growth.error if has_all else "")
        waiting = work.waiting or growth.waiting
        return evolve(made, size=growth.size, ended=growth.ended, error=error, waiting=waiting)

    def _take_result(self, status: Status) -> None:
        """Add the status's new items to those awaited, and drop those that the last piece of work made ready.

        Failures and hits are kept until a status shows them.
        """
        made, size = self._made_ready, status.size
        awaited = made.awaited.resized(size) | Selection.of_runs(size, [range(made.ready or 0, size)])
        if piece := self._work.result():
            indexes, found = piece
            awaited -= Selection.of(size, indexes)
            failed, placed = sorted([*made.failed, *found.failed]), sorted([*made.placed, *found.placed])
            made = evolve(found, failed=failed, placed=placed, hits=sorted([*made.hits, *found.hits]))
        due = status.columns.due
        self._made_ready = evolve(
            made,
            ready=size,
            awaited=due.where_nonzero(awaited),
            failed=list(compress(made.failed, due.take([index for index, _ in made.failed]))),
            placed=list(compress(made.placed, due.take([each.index for each in made.placed]))),
            hits=list(compress(made.hits, due.take(made.hits))),
        )

    def _open(self, spec: ArraySpec, status: Status, look_up: LookUp) -> RowWriter:
        own_table(spec, status)
        look_up.book.open(Scan())
        writer = RowWriter(spec, self._surroundings.cwd)
        self._looked_up = status.size if has_used_cache(writer.prefix) else 0
        return writer

    def _make_ready(
        self,
        spec: ArraySpec,
        status: Status,
        writer: RowWriter,
        chain: Chain | None,
        due: list[int],
        look_up: LookUp,
        scan: Scan,
    ) -> tuple[list[int], Intake]:
        """Return the items that are ready now, and what was found for them. An error leaves the rest out."""
        check_owner(writer.prefix, spec.uid)
        causes = chain.failures(due) if chain else dict.fromkeys(due, "")
        stop, error = self._resolve(chain, causes, writer) if chain else (due[-1] + 1, "")
        ready = [index for index in due if index < stop]
        runnable = [index for index in ready if not causes[index]]
        failed = [(index, causes[index]) for index in ready if causes[index]]
        looked_up = self._looked_up
        if spec.cache:
            self._looked_up = max(looked_up, stop)
        placed, hits = look_up.find(spec, status, scan, runnable, [index for index, _ in failed], looked_up)
        # Only a look-up that broke off leaves hits that no round is told of.
        self._looked_up = looked_up
        return ready, Intake(failed=failed, placed=placed, hits=hits, error=error)

    def _resolve(self, chain: Chain, causes: dict[int, str], writer: RowWriter) -> tuple[int, str]:
        """Store a row for each item, or note why it has none. Return the index reached, and any error."""
        indexes, end = [index for index in causes if not causes[index]], max(causes) + 1
        rows, stored, cause = {}, 0, ""
        try:
            for index, row in zip(indexes, chain.rows(indexes, self._surroundings.cwd), strict=True):
                if isinstance(row, str):
                    causes[index] = row
                else:
                    rows[index] = row
        except ValueError as error:
            cause = str(error)
        try:
            for count in writer.add(rows):
                stored += count
        except ValueError as error:
            cause = str(error)
        return [*(index for index in indexes if not causes[index]), end][stored], cause
