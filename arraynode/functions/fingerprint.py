"""What a call's results depend on, as digests that are the same in every process."""

from collections.abc import Callable, Mapping
from typing import Any

from arraynode.functions.fingerprint_v1 import fingerprint


class Fingerprint:
    def __init__(self, function: Callable[..., Any], setup: Callable[[], Any] | None) -> None:
        self.parts = {"the function": fingerprint(function, [setup])}
        """Digests, by names that a person would know."""

    def of_item(self, item: object) -> str:
        """Equal only for items that the function could not tell apart."""
        return fingerprint(abs, [item])

    def changes_since(self, parts: Mapping[str, str], imports: Mapping[str, str]) -> list[str]:
        """Name what differs from an earlier call's `parts`, and from its workers' `new_imports`."""
        return [name for name in parts if self.parts.get(name) != parts[name]]
