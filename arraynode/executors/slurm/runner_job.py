"""A map's runner as a job of its own, since login nodes end a user's processes at logout.

Each such job first submits its successor, which Slurm holds back while another job of that name lives. A
runner that ends by itself cancels its successor. One that Slurm ends, as at a time limit, is replaced.
"""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from arraynode.executors import ArraySpec, Wait
from arraynode.executors.slurm.commands import Commands, lines_of
from arraynode.executors.slurm.options import Option, directives, parse_option, shell_defaults
from arraynode.executors.slurm.sbatch import submit_script
from arraynode.executors.slurm.site import Site

_OPTIONS_VARIABLE = "ARRAYNODE_SLURM_RUNNER_OPTIONS"
_SHARED_WITH_MAP = ("account", "clusters", "partition", "qos", "reservation", "time", "wckey")
_MEGABYTES = 1000

# The exit codes 130 and 143 say that a signal reached the runner before it reached this script.
_SCRIPT = """\
#!/bin/sh
{directives}
exec >/dev/null 2>>{log}
cd {cwd} || exit
successor() {{ sbatch --parsable --ignore-pbs "$0"; }}
next=$(successor) || {{ until sleep 60 && successor; do :; done & }}
{command}
case $? in 130 | 143) ;; *) scancel --quiet "${{next%;*}}" ;; esac
"""


class RunnerJob:
    start_seconds = 5.0

    def __init__(self, spec: ArraySpec, options_of_map: Sequence[Option]) -> None:
        self._spec, self._options_of_map = spec, dict(options_of_map)
        self._name = "arraynode-runner-" + re.sub(r"\W", "", spec.uid)
        self._commands = Commands(self._options_of_map.get("clusters") or "")
        self._filter = f"--user={os.getuid()}", f"--name={self._name}"

    def start(self, command: Sequence[str], log: Path) -> str:
        options = {name: value for name, value in self._options_of_map.items() if name in _SHARED_WITH_MAP}
        options |= {"ntasks": "1", "cpus-per-task": "1", "mem": f"{_MEGABYTES}M"}
        options |= dict(map(parse_option, shlex.split(os.environ.get(_OPTIONS_VARIABLE, ""))))
        options |= {"job-name": self._name, "dependency": "singleton", "no-requeue": None}
        options |= {"output": "/dev/null", "chdir": "/", "export": "ALL"}
        # The shell's defaults are for the map's jobs. Given to sbatch, they would override this script.
        defaults = [f"{name}={value}" for name, value in shell_defaults().items()]
        script = _SCRIPT.format(
            directives="\n".join(directives(options.items())),
            log=shlex.quote(os.fspath(log)),
            cwd=shlex.quote(os.getcwd()),
            command=" ".join([*(f"export {shlex.quote(each)};" for each in defaults), shlex.join(command)]),
        )
        try:
            if options.get("partition") == self._options_of_map.get("partition"):
                self._check_room()
            self._commands.run("scancel", "--quiet", *self._filter)
            return f"Slurm job {submit_script(self._commands, script)}"
        except Wait as refused:
            advice = f"{_OPTIONS_VARIABLE} can give that job other options"
            raise ValueError(f"the runner's job was not submitted ({refused.reason}). {advice}") from None

    def why_not_started(self) -> str:
        try:
            listing = self._commands.run("squeue", "--noheader", "--all", "--format=%i %T %r", *self._filter)
        except Wait as refused:
            return f"it is not known whether its runner is in Slurm's queue ({refused.reason})"
        jobs = [line.split(maxsplit=2) for line in lines_of(listing)]
        if not (live := [job for job in jobs if len(job) == 3 and job[1] != "COMPLETING"]):
            return ""
        number, state, reason = min(live, key=lambda job: job[1] == "PENDING")
        doing = f"pending ({reason})" if state == "PENDING" else "starting"
        return f"its runner, Slurm job {number}, is {doing}"

    def dismiss(self) -> None:
        with suppress(Wait):  # The job will find that the map has ended.
            self._commands.run("scancel", "--quiet", "--state=PENDING", *self._filter)

    def _check_room(self) -> None:
        """Refuse to take a part of the only node, if the map's jobs would wait for that part for ever."""
        options, needs = self._options_of_map, self._spec.pod.amounts_after(0) if self._spec.pod else {}
        if not (node := Site(self._commands, options.get("partition")).only_node):
            return
        asked = options.get("cpus-per-task") or ""
        cpus = int(asked) if asked.isdecimal() else needs.get("cpu", 1)
        if (
            "exclusive" in options
            or not node.is_shared
            or cpus > node.cpus - node.threads_per_core
            or needs.get("memory", 0) > max(node.megabytes - _MEGABYTES, 0) << 20
        ):
            raise ValueError(
                f"beside a runner's job, the only node, {node.name}, has no room for a job of the map. Leave "
                f"out --detach, or name another partition for the runner in {_OPTIONS_VARIABLE}"
            )
