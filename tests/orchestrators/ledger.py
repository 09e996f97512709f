"""A map whose executions a test can count, hold up and break from outside."""

from collections import Counter
from pathlib import Path

from arraynode import ArraySpec, Run, SubtaskPhase, Task
from tests.orchestrators.square import square


class Ledger:
    """A map of `square`. Its folder stands for a system outside, which only the task and the test use."""

    def __init__(self, folder, prefix, size):
        self.folder, self.prefix, self.size = Path(folder), prefix, size
        self.folder.mkdir(exist_ok=True)
        (self.folder / "executions").touch()
        # A pod's task is another user.
        (self.folder / "executions").chmod(0o666)
        self.folder.chmod(0o755)

    def spec(self, **fields):
        return ArraySpec(
            name="squares",
            task=Task.from_function(square, constants={"folder": str(self.folder)}),
            items={"n": list(range(self.size))},
            output_prefix=self.prefix,
            batch="auto",
            parallelism=2,
            keep_going=True,
            **fields,
        )

    def hold(self, n):
        """The item waits until the file that this returns is removed."""
        (path := self.folder / f"hold-{n}").touch()
        return path

    def slow_down(self, n):
        """The item takes a second until the file that this returns is removed."""
        (path := self.folder / f"slow-{n}").touch()
        return path

    def break_(self, n):
        """The item fails until the file that this returns is removed."""
        (path := self.folder / f"break-{n}").touch()
        return path

    def executions(self):
        return Counter(int(n) for n, _ in self._lines())

    def homes(self):
        """The HOME of each execution, in the order in which they began."""
        return [home for _, home in self._lines()]

    def status(self):
        return Run.open(self.prefix).status

    def committed(self):
        """The items that a reader of the prefix sees as succeeded."""
        if not self._lines():
            return set()
        return {each.index for each in self.status().subtasks() if each.phase is SubtaskPhase.SUCCEEDED}

    def check_results(self):
        outputs = [result.outputs for result in Run.open(self.prefix).results()]
        assert outputs == [{"stdout": f"{n * n}\n"} for n in range(self.size)]

    def _lines(self):
        # The last line may be half written.
        return [line.split(" ", 1) for line in (self.folder / "executions").read_text().split("\n")[:-1]]
