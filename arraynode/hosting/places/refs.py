"""What a user's word for a map names: a run folder, a resource or a prefix. A folder that exists wins."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl

from arraynode.hosting.places.folder import STORE, RunFolder
from arraynode.hosting.places.place import Place, PrefixPlace
from arraynode.storage.prefix.owner import OWNER
from copilot import storage
from copilot.formats.layout import host_folder

_RESOURCE = re.compile(r"arraynodes?(?:\.arraynode\.dev)?/([^/]+)")


class Ref(NamedTuple):
    text: str
    namespace: str | None = None
    context: str | None = None

    @property
    def resource_name(self) -> str | None:
        found = _RESOURCE.fullmatch(self.text)
        return found[1] if found and not os.path.isdir(self.text) else None

    @property
    def folder(self) -> Path | None:
        """The run folder that the text names, if it names one. The folder may be missing or damaged."""
        path = Path(storage.local_path(self.text))
        is_prefix = not storage.is_local(self.text) or (
            ((path / OWNER).exists() or os.path.exists(host_folder(os.fspath(path))))
            and not (path / STORE).exists()
        )
        return None if is_prefix or self.resource_name else path

    def open_to_read(self) -> Place:
        (place := self.open()).catch_up()
        return place

    def open(self) -> Place:
        if folder := self.folder:
            return RunFolder.open(folder)
        if name := self.resource_name:
            from arraynode.hosting.places.resource import ResourcePlace

            return ResourcePlace.open(name, self.namespace, self.context)
        return PrefixPlace(storage.absolute(self.text).rstrip("/") or "/")


def open_address(address: str) -> Place:
    """Open the place at `address`. A folder's address is a full path, so it never looks like a resource."""
    text, _, query = address.partition("?") if address.startswith("arraynode/") else (address, "", "")
    return Ref(text, **dict(parse_qsl(query))).open()
