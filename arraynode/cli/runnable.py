"""Whether a plan's command can be run at all."""

import os
import re
import shutil
from collections.abc import Sequence

from arraynode.executors.agents.registry import AgentRegistry
from arraynode.hosting.plan import Plan

_PLACEHOLDER = re.compile(r"\{\{[^{}]*\}\}")
_SHELL_HINT = "; for a line of shell, use sh -c '...'"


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
        hint = _SHELL_HINT if " " in program else ""
        raise ValueError(f"the command {program!r} is not found or not executable{hint}")


def refuse_line_of_shell(command: Sequence[str]) -> None:
    if len(command) == 1 and _is_line_of_shell(command[0]):
        raise ValueError(
            f"the command {command[0]!r:.200} is one word, so it would be a program's name{_SHELL_HINT}"
        )


def _is_line_of_shell(word: str) -> bool:
    """A program's path may have a space or a placeholder, as in `./my tools/{{name}}`."""
    text = _PLACEHOLDER.sub("x", word).strip()
    if shutil.which(word) or not (parts := text.split()):
        return False
    if any(mark in text for mark in "|;<>`\n") or "&&" in text or "$(" in text:
        return True
    return len(parts) > 1 and ("/" not in parts[0] or shutil.which(parts[0]) is not None)
