"""Gives one job array to sbatch, with a time limit that the site accepts."""

import re
from collections.abc import Mapping, Sequence

from attrs import frozen

from arraynode.executors import Submission
from arraynode.executors.slurm import script, time_limit
from arraynode.executors.slurm.commands import Commands, Refused, Unreadable
from arraynode.executors.slurm.holds import Holds, SubmittedJob
from arraynode.executors.slurm.options import Option
from arraynode.executors.slurm.site import Site

_NUMBER = re.compile(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?$", re.MULTILINE)
"""The job's number. A site's wrapper of sbatch may print other lines too, and may drop --parsable."""


@frozen
class Sbatch:
    commands: Commands
    site: Site
    holds: Holds
    options: Sequence[Option]
    cwd: str

    def submit(self, array: Sequence[Submission]) -> str:
        """Submit an array and return its number. Raises Refused only if our time limit is not to blame."""
        if wanted := script.wanted_minutes(array, self.options):
            wanted = min(wanted, self.site.max_minutes, self.holds.max_minutes(array[0]))
        minutes, other_refusal = wanted, None
        while True:
            try:
                number = self._run(array, minutes)
                break
            except Refused as refused:
                if refused.is_submit_limit or refused.may_pass:
                    raise
                if not minutes:
                    raise other_refusal or refused from None
                if refused.speaks_of_time:
                    minutes = time_limit.shorter_than(minutes)
                else:
                    # A site's own filter may refuse the time limit in any words.
                    minutes, other_refusal = time_limit.NO_LIMIT_OF_OURS, refused
        if minutes < wanted:
            self.holds.shorten(array[0], minutes)
        return number

    def _run(self, array: Sequence[Submission], minutes: int) -> str:
        self.holds.submitted |= {job.name: SubmittedJob(job, minutes) for job in array}
        text = script.script_of(array, self.options, self.cwd, minutes)
        return submit_script(self.commands, text, array[0].env)


def submit_script(commands: Commands, text: str, env: Mapping[str, str] = {}) -> str:
    """Submit a script, and return the job's number."""
    answer = commands.run("sbatch", "--parsable", "--ignore-pbs", stdin=text, env=env)
    numbers: list[str] = _NUMBER.findall(answer)
    if len(numbers) != 1:
        raise Unreadable("sbatch", answer.strip())
    return numbers[0]
