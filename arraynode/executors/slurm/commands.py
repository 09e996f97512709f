"""Runs Slurm's commands, and tells their errors apart."""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress

from arraynode.executors import Wait

_ANSWER_SECONDS = 120
_CHECK_SECONDS = 0.2
# These variables of a login shell or an enclosing job would override the script, filter the queue or mislead
# the tasks.
_SLURMS_OWN = re.compile(r"(SBATCH|SCANCEL|SCONTROL|SINFO|SQUEUE|SLURMD?)_(?!(CONF|CONF_SERVER|JWT)$)")
_PASSING = re.compile(
    r"timed out|unable to contact|connect(ion|ed)|zero bytes|standby|temporarily|authentication"
    r"|unexpected message|shutting down|rate limit|inactive or drain|i/o error|^$",
    re.IGNORECASE,
)
_TIME = re.compile(r"wall|time|min(ute)?s|hours", re.IGNORECASE)
_NAME_OF_LIMIT = re.compile(r"[A-Z]\w*[a-z][A-Z]\w*")


class Refused(Wait):
    """A command failed. `said` is Slurm's reason."""

    def __init__(self, program: str, said: str) -> None:
        lines = (re.sub(rf"^{program}: (error: )?", "", line.strip()) for line in said.splitlines())
        self._lines = list(dict.fromkeys(filter(None, lines)))
        self.said = "; ".join(self._lines)
        # Slurm says this of any cluster that it cannot reach, and blames its database for an unknown one.
        self._is_cluster_out_of_reach = "invalid entry for --cluster" in self.said
        is_unknown_cluster = self._is_cluster_out_of_reach and "database" in self.said
        super().__init__(f"{program}: {self.said or 'it gave no answer'}", fails_new_maps=is_unknown_cluster)

    @property
    def is_submit_limit(self) -> bool:
        """Whether a limit on submits was met. Slurm may name the limit before its sentence for all limits."""
        if names := list(filter(_NAME_OF_LIMIT.fullmatch, self._lines)):
            return any("Submit" in name for name in names)
        return "job submit limit" in self.said or "sleeping and retrying" in self.said

    @property
    def may_pass(self) -> bool:
        if self._is_cluster_out_of_reach:
            return not self.fails_new_maps
        # The lines before the last may quote the user's own words.
        return bool(_PASSING.search("".join(self._lines[-1:])))

    @property
    def speaks_of_time(self) -> bool:
        """Whether a shorter time limit may be accepted. The sentence for a policy always mentions time."""
        return any(_TIME.search(line) for line in self._lines if "job submit limit" not in line)


class Unreadable(Wait):
    """A command succeeded, but what it printed is not what any Slurm that we know prints."""

    def __init__(self, program: str, line: str) -> None:
        super().__init__(f"{program} printed what arraynode cannot read: {line[:200]!r}", fails_new_maps=True)


def lines_of(answer: str) -> list[str]:
    """The lines of an answer, less the empty ones and the heading that names its cluster."""
    return [
        line for line in answer.split("\n") if line.strip() and not re.fullmatch(r"CLUSTER: [^\s|]+", line)
    ]


class Commands:
    """Runs Slurm's commands. All five take the cluster from the variable SLURM_CLUSTERS."""

    def __init__(self, cluster: str = "") -> None:
        self.is_closed = False
        self._env = {name: value for name, value in os.environ.items() if not _SLURMS_OWN.match(name)}
        self._env |= {"SLURM_CLUSTERS": cluster} if cluster else {}

    def run(self, program: str, *arguments: str, stdin: str = "", env: Mapping[str, str] = {}) -> str:
        # With a file and not a pipe, the death of this process cannot cut a script short.
        with tempfile.TemporaryFile() as given:
            given.write(os.fsencode(stdin))
            given.seek(0)
            try:
                process = subprocess.Popen(
                    [program, *arguments],
                    stdin=given,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    env={**self._env, **env},
                    start_new_session=True,
                )
            except FileNotFoundError:
                raise Wait(
                    f"{program} is not on PATH: is this a Slurm login node?", fails_new_maps=True
                ) from None
        with process:
            printed, said = self._follow(program, process)
        if process.returncode:
            raise Refused(program, said.decode(errors="replace"))
        return printed.decode(errors="replace")

    def _follow(self, program: str, process: subprocess.Popen[bytes]) -> tuple[bytes, bytes]:
        """Return a command's stdout and stderr, or kill the command and raise Refused.

        While the queue is full, sbatch would keep trying for minutes, and hold up every other call.
        """
        deadline, said = time.monotonic() + _ANSWER_SECONDS, b""
        while not (self.is_closed or said) and time.monotonic() < deadline:
            try:
                return process.communicate(timeout=_CHECK_SECONDS)
            except subprocess.TimeoutExpired as so_far:
                said = so_far.stderr if so_far.stderr and b"sleeping and retrying" in so_far.stderr else b""
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # Raise even after an exit with 0, since an unread answer must not pass for an empty queue.
        raise Refused(program, said.decode(errors="replace"))
