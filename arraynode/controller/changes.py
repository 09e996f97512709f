"""A watch's listener that passes on every change."""

import logging
from collections.abc import Callable, Iterator

from arraynode.kube.client import Object

log = logging.getLogger(__name__)


class ChangeListener:
    """Turns a watch's lists into changes, so that a deletion while the watch was down is noticed too."""

    def __init__(
        self,
        plural: str,
        on_change: Callable[[Object, bool], None],
        on_listed: Callable[[], None] | None = None,
    ) -> None:
        self.plural = plural
        self.is_open = False
        self._on_change, self._on_listed = on_change, on_listed
        self._names: dict[str, Object] = {}

    def listed(self, objects: Iterator[Object]) -> None:
        present = {each["metadata"]["uid"]: each for each in objects}
        for uid in self._names.keys() - present.keys():
            self.changed({"metadata": self._names[uid]}, deleted=True)
        for each in present.values():
            self.changed(each, deleted=False)
        if self._on_listed:
            self._on_listed()

    def changed(self, changed: Object, *, deleted: bool) -> None:
        metadata = changed["metadata"]
        if deleted:
            self._names.pop(metadata["uid"], None)
        else:
            self._names[metadata["uid"]] = {key: metadata[key] for key in ("namespace", "name", "uid")}
        self._on_change(changed, deleted)

    def connection(self, error: Exception | None) -> None:
        self.is_open = error is None
        if error:
            log.warning("%s cannot be watched: %s", self.plural, error)
