"""Where a map is kept, as its readers see it: a host's store, a run folder, a resource or a prefix."""

import shlex
from collections.abc import Iterator
from typing import NoReturn

from attrs import evolve

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.hosting.executors import ExecutorKind, kind_of
from arraynode.hosting.plan import Cluster, Plan, Slurm
from arraynode.hosting.stores.store import SavedMap, Store, read_existing
from arraynode.storage.prefix.final_status import read_final_status
from arraynode.storage.records.archive import Archive
from copilot import storage


class Place:
    """As it stands, a map in a host's store."""

    context: str | None = None
    address = ""
    """What `open_address` takes, in any process. Empty if only the host can reach the map."""

    def __init__(self, store: Store, uid: str) -> None:
        self.store, self.uid = store, uid

    @property
    def ref(self) -> str:
        """The words that name it in a shell command."""
        return shlex.quote(self.address or self.uid)

    @property
    def spec(self) -> ArraySpec:
        return read_existing(self.store, self.uid).spec

    @property
    def status(self) -> Status:
        return read_existing(self.store, self.uid).status

    @property
    def prefix(self) -> str:
        return self.spec.output_prefix or ""

    @property
    def plan(self) -> Plan:
        """Only a run folder keeps a plan. Elsewhere, the spec's options tell which executor it was for."""
        spec = self.spec
        plan = Plan(spec=spec, items_digest="", cwd="/", agents="host" if spec.agent else None)
        if not (pod := spec.pod):
            return plan
        if pod.image or pod.template or pod.namespace or not storage.is_local(spec.output_prefix or ""):
            return evolve(plan, cluster=Cluster(context=self.context))
        return evolve(plan, slurm=Slurm())

    @property
    def kind(self) -> ExecutorKind:
        return kind_of(self.plan)

    def has_runner(self) -> bool:
        return not self.status.done

    def open_archive(self) -> Archive:
        return Archive(self.prefix, self.uid)

    def check_data(self) -> None:
        """Raises ValueError or OSError if the prefix cannot give this map's results."""

    def check_steerable(self) -> None:
        """Raises ValueError if nothing would act on a change."""

    def delete(self) -> None:
        """Remove what keeps the map apart from its files, if anything does."""

    def spec_to_retry(self, spec: ArraySpec) -> ArraySpec:
        """What the changes of a retry are laid over."""
        return spec

    def recent_rate(self, status: Status) -> float | None:
        return None

    def live_log(self, index: int, attempt: int, *, follow: bool) -> Iterator[bytes] | None:
        """Both streams of an attempt that runs, if they can be had before they are stored."""
        return None


class EndedPrefix(Place):
    """A prefix with a final status, which is a store of one map that cannot be written."""

    def __init__(self, prefix: str) -> None:
        spec, status = read_final_status(prefix)
        self.address, self._saved = prefix, SavedMap(spec=spec, status=status)
        super().__init__(self, spec.uid)

    def uids(self) -> list[str]:
        return [self.uid]

    def read(self, uid: str) -> SavedMap | None:
        return self._saved if uid == self.uid else None

    def write(self, saved: SavedMap, *, replacing: SavedMap | None) -> None:
        self.check_steerable()

    def check_steerable(self) -> NoReturn:
        raise ValueError(
            f"{self.address} is a prefix, which is read-only: name a run folder or arraynode/NAME"
        )
