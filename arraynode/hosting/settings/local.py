"""A map on this machine's processes."""

import os
import shutil
from collections.abc import Mapping
from typing import Any, Self

from attrs import evolve, field, frozen

from arraynode.core.pod import check_variables
from arraynode.core.spec import MAX_ITEMS, ArraySpec
from arraynode.document.changes import changed
from arraynode.document.command import SHELL_HINT
from arraynode.executors import Traits
from arraynode.executors.local import LocalExecutor
from arraynode.hosting.settings.record import Launch, RunSettings
from arraynode.storage.surroundings import Surroundings


@frozen(kw_only=True)
class LocalSettings(RunSettings):
    traits = Traits(name="local", outlives_host=False, has_slots=True)
    keywords = ()
    has_journal = True

    env: Mapping[str, str] = field(factory=dict, repr=False)
    """Variables that tasks get on top of the runner's own."""

    def __attrs_post_init__(self) -> None:
        check_variables(self.env)
        for name, value in self.env.items():
            if not isinstance(value, str):
                raise ValueError(f"the variable {name} must be text, not a {type(value).__name__}")

    @classmethod
    def _adapted(cls, spec: ArraySpec, options: dict[str, Any]) -> ArraySpec:
        """Drop the spec's pod options, except for the variables, which local processes use too."""
        if "slots" in options:
            raise ValueError("--slots is for pods and Slurm. Here, -j says how many items run at once")
        options["env"] = {**(spec.pod.env if spec.pod else {}), **options.get("env", {})}
        return evolve(spec, pod=None, slots=None)

    def open(self, spec: ArraySpec, work_dir: str = "") -> LocalExecutor:
        # The spec's parallelism is the only bound, so the executor need not be told when it changes.
        return LocalExecutor(processes=MAX_ITEMS, cwd=self.cwd, work_dir=work_dir, env=self.env)

    def check(self, spec: ArraySpec) -> None:
        super().check(spec)
        self.check_cwd()
        if not (program := self.launch(spec).command[0]) or "{{" in program:
            return
        entries = os.get_exec_path({**os.environ, **self.env})
        path = os.pathsep.join(os.path.join(self.cwd, entry) for entry in entries)
        if not shutil.which(os.path.join(self.cwd, program) if os.sep in program else program, path=path):
            hint = SHELL_HINT if " " in program else ""
            raise ValueError(f"the command {program!r} is not found or not executable{hint}")

    def surroundings(self) -> Surroundings:
        return evolve(super().surroundings(), env=self.env)

    def launch(self, spec: ArraySpec) -> Launch:
        return evolve(super().launch(spec), env=self.env)

    def _changed(self, spec: ArraySpec, changes: dict[str, Any]) -> tuple[ArraySpec, Self]:
        settings = evolve(self, env={**self.env, **changes.pop("env", {})})
        return changed(spec, **changes), settings
