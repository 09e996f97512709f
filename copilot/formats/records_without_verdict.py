"""Reads an error record from before records held their verdict, when only their prose told it."""

from typing import Any

_LAST_OF_ITS_POD = "\nThe rest of its batch did not start."
_FATAL_CAUSES = (
    "the output prefix cannot be ",
    "the item table cannot be read",
    "the working folder cannot be entered",
    "command not found: ",
    "command cannot be run: ",
    "the agent answered UNAUTHENTICATED",
    "the agent answered PERMISSION_DENIED",
)


def with_verdict(document: dict[str, Any]) -> dict[str, Any]:
    verdict, cause, message = document.get("kind"), str(document.get("cause")), str(document.get("message"))
    if verdict == "permanent" and cause.startswith(_FATAL_CAUSES):
        verdict = "fatal"
    elif (verdict, cause, message) == ("system", "stopped", ""):
        verdict = "stopped"
    return document | {"verdict": verdict, "ends_job": message.endswith(_LAST_OF_ITS_POD)}
