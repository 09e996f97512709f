"""One life of a host: the real loop and job table, whose every request passes through the world."""

from contextlib import suppress
from functools import partial

from arraynode.executors import Backend, Wait
from arraynode.executors.table.records import MapRecords
from arraynode.executors.table.table import JobTable, Lanes
from arraynode.hosting.loop.leased import LeasedLoop
from arraynode.hosting.places.place import Place
from arraynode.hosting.run import Run
from arraynode.hosting.stores.pending import PendingSubmit
from arraynode.hosting.submitting import Submit
from copilot.storage import StorageUnavailable
from tests.simulation.bucket import PREFIX, Bucket
from tests.simulation.checker import require
from tests.simulation.hosts.threads import SimulatedPool, SimulatedProcess, current_process, wait_until

MAY_APPEAR_SECONDS = 2


class SimulatedHost(SimulatedProcess):
    def __init__(self, world, name, store, offset, rate, lease_seconds):
        super().__init__(world.scheduler, offset, rate)
        self.world, self.name, self.store = world, name, store
        self.has_submitted = self.is_closing = False
        self.is_cut_off = False
        """Whether a request to storage has failed in the present turn."""
        self.backend, work = BackendOfHost(world), SimulatedPool(self)
        table = JobTable(self.backend, Lanes(work, work, work), open_records=self._records_of)
        self.loop = LeasedLoop(
            table,
            StoreOfHost(world, store),
            sink=None,
            lease_seconds=lease_seconds,
            turns=SimulatedPool(self, after_call=self._end_turn),
            timers=SimulatedPool(self, self._read_clock),
        )
        self.loop._hooks.log_failure = self._check_failure
        self.run = Run(Place(store, world.spec.uid), self.loop)
        self.submit(self._start)

    def __repr__(self):
        return self.name

    @property
    def saved(self):
        return self.store.read(self.world.spec.uid)

    def close(self):
        def call():
            self.loop.close()
            self.die()

        self.is_closing = True
        self.submit(call)

    def _start(self):
        """Does what `Host` and its `submit` do, which wait on real threads."""
        spec, submits = self.world.spec, self.loop.shown.submits
        self.loop.store.is_reliable = True
        self.loop.start()
        submit = Submit(self.loop, spec, None, refresh=False)
        submits[spec.uid] = PendingSubmit(submit.as_new, is_held=submit.is_new)
        submit.begin()
        # As an abort or a scale does for a real submit, a wish to steer ends the wait for the prefix.
        wait_until(lambda: _has_read_prefix(submit) or self.world.is_hurried(self))
        del submits[spec.uid]
        self.loop.store.is_reliable, self.has_submitted = False, True
        self.loop.wake(spec.uid)

    def _records_of(self, spec):
        return MapRecords(spec) if spec.task else self.world.cluster.records_of(spec)

    def _read_clock(self):
        """A process can be paused between two looks at its fence, with no request in between."""
        if current_process() is self:
            self.world.before_clock(self)
        return self.clock()

    def _end_turn(self):
        self.is_cut_off = False
        require(not self.loop._errors, "no passing fault is raised to a waiter", self, self.loop._errors)

    def _check_failure(self, uid, error, seconds):
        require(isinstance(error, ConnectionError | StorageUnavailable), "a turn raises nothing", self, error)


def _has_read_prefix(submit):
    with suppress(StorageUnavailable):
        submit.take_from_prefix()
        return True
    return False


class BackendOfHost(Backend):
    poll_seconds, calls_at_once, runs_workers = 5, 8, False

    def __init__(self, world):
        self._world, self._cluster, self.traits = world, world.cluster, world.cluster.traits

    def submit(self, jobs):
        self._call("launch", self._cluster.submit, jobs, may_appear_seconds=MAY_APPEAR_SECONDS)

    def cancel(self, jobs):
        self._call("stop", self._cluster.cancel, jobs)

    def remove(self, jobs):
        self._call("release", self._cluster.remove, jobs)

    def poll(self):
        try:
            return self._world.request("poll", "", self._cluster.poll)
        except ConnectionError:
            raise Wait("no answer") from None

    def _call(self, verb, effect, jobs, **options):
        try:
            self._world.request(verb, [tuple(each.job.key) for each in jobs], partial(effect, jobs))
        except ConnectionError:
            raise Wait("no answer", **options) from None


class StoreOfHost:
    is_reliable = False
    """Set during a submit, which would wait out an outage in real time."""

    def __init__(self, world, store):
        self._world, self._store, self.unfinished = world, store, store.unfinished

    def read(self, uid):
        return self._world.request("load", "", partial(self._store.read, uid), may_fail=not self.is_reliable)

    def write(self, saved, *, replacing):
        def effect():
            self._store.write(saved, replacing=replacing)
            self._world.checker.status_saved(self._store, saved, is_cut_off=current_process().is_cut_off)

        self._world.request("save", saved.status, effect, may_fail=not self.is_reliable)


class BucketOfHosts:
    """Takes the place of the file system. Pods and checks reach the bucket with no fault."""

    _strip_protocol = staticmethod(Bucket._strip_protocol)

    def __init__(self, world):
        self._world, self._bucket = world, Bucket()

    def pipe_file(self, url, data, mode="overwrite"):
        self._call("create" if mode == "create" else "write", "pipe_file", url, data, mode)

    def put_file(self, path, url):
        with open(path, "rb", buffering=0) as file:
            self.pipe_file(url, file.read())

    def rm_file(self, url):
        self._call("remove", "rm_file", url)

    def __getattr__(self, name):
        return partial(self._call, "read", name)

    def _call(self, verb, method, url, *arguments, **options):
        effect = partial(getattr(self._bucket, method), url, *arguments, **options)
        return self._world.request(verb, url.removeprefix(f"{PREFIX}/"), effect)
