"""What scontrol and sinfo say of the cluster. Each is asked once."""

import re
from functools import cached_property
from typing import NamedTuple

from arraynode.executors.slurm.commands import Commands, Unreadable, lines_of
from arraynode.executors.slurm.time_limit import YEAR_MINUTES

_PARTITION = re.compile(r"(\S+?)(\*?) +(?:infinite|n/a|(?:(\d+)-)?(?:(\d+):)?(\d+):\d+)")
_NODE = re.compile(r"(\S+?)(\*?) (\S+) (\d+) (\d+) (\d+) (\S+)")


class ClusterNode(NamedTuple):
    name: str
    cpus: int
    threads_per_core: int
    megabytes: int
    is_shared: bool
    """Whether several jobs can have parts of the node."""


class Site:
    def __init__(self, commands: Commands, partitions: str | None) -> None:
        self._commands, self._partitions = commands, partitions.split(",") if partitions else []

    @property
    def max_array_size(self) -> int:
        """Every task of an array has a number below this."""
        return self._setting("MaxArraySize")

    @property
    def max_array_tasks(self) -> int:
        is_set = "max_array_tasks" in self._config
        return self._setting("max_array_tasks") if is_set else self.max_array_size

    @property
    def min_job_age(self) -> int:
        """How many seconds a job that has ended stays in the queue. 0 means for ever."""
        return self._setting("MinJobAge")

    @cached_property
    def max_minutes(self) -> int:
        """The longest time limit that all of our partitions allow."""
        limits = [YEAR_MINUTES]
        for line in lines_of(self._commands.run("sinfo", "--noheader", "--all", "--format=%P %l")):
            if not (fields := _PARTITION.fullmatch(line.strip())):
                raise Unreadable("sinfo", line)
            name, is_default, *time = fields.groups()
            if any(time) and self._is_ours(name, is_default):
                days, hours, minutes = (int(part or 0) for part in time)
                limits.append((days * 24 + hours) * 60 + minutes)
        return min(limits)

    @property
    def only_node(self) -> ClusterNode | None:
        """The node of our partitions, if they have just one."""
        listing = self._commands.run("sinfo", "--noheader", "--all", "--Node", "--format=%P %N %c %Z %m %h")
        nodes = {}
        for fields in filter(None, map(_NODE.match, lines_of(listing))):
            partition, is_default, name, cpus, threads, megabytes, sharing = fields.groups()
            if self._is_ours(partition, is_default):
                is_shared = sharing != "EXCLUSIVE" and "select/linear" not in self._config
                nodes[name] = ClusterNode(name, int(cpus), int(threads), int(megabytes), is_shared)
        return nodes.popitem()[1] if len(nodes) == 1 else None

    def _is_ours(self, partition: str, default_mark: str) -> bool:
        return partition in self._partitions if self._partitions else bool(default_mark)

    @cached_property
    def _config(self) -> str:
        return self._commands.run("scontrol", "show", "config")

    def _setting(self, name: str) -> int:
        if value := re.search(rf"\b{name} *= *(\d+)( sec|,|\s*$)", self._config, re.MULTILINE):
            return int(value[1])
        lines = lines_of(self._config)
        del self._config  # The next answer may be whole.
        raise Unreadable("scontrol", next((line for line in lines if name in line), "".join(lines[:1])))
