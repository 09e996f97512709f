"""Whether a plan's command can be run at all."""

import os
import shutil

from arraynode.document.command import SHELL_HINT, refuse_line_of_shell
from arraynode.executors.agents.registry import AgentRegistry
from arraynode.hosting.plan import Plan


def check_runnable(plan: Plan) -> None:
    """Refuse once what would fail every local process, and fail its item for good."""
    if plan.agents is not None:
        AgentRegistry(plan.agents).close()
        return
    command = plan.spec.task.command if plan.spec.task else ("",)
    refuse_line_of_shell(command)
    if plan.cluster is not None:
        return
    if not os.path.isdir(plan.cwd):
        raise ValueError(f"the tasks ran in {plan.cwd}, which is gone: repeat the `run` from its new place")
    program = command[0]
    if not program or "{{" in program:
        return
    path = os.pathsep.join(
        os.path.join(plan.cwd, entry) for entry in os.get_exec_path({**os.environ, **plan.env})
    )
    if not shutil.which(os.path.join(plan.cwd, program) if os.sep in program else program, path=path):
        hint = SHELL_HINT if " " in program else ""
        raise ValueError(f"the command {program!r} is not found or not executable{hint}")
