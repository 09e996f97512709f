"""The base of the project's exceptions. It is here because the copilot imports nothing of arraynode."""


class Error(Exception):
    """The base of the exceptions that arraynode defines for its callers. Many have a built-in base too."""
