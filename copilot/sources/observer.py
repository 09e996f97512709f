"""Stamps a source by its label, and tells whether a stored stamp still holds.

A label is a kind, a colon and a name. It says how to find the source, so a project that was moved, or a new
shell, finds the same source.

    file:PATH       a file. A relative path starts in the tasks' folder
    tree:PATH       a file, or a folder with all that is in it
    word:TEXT       the file that a word of a shell script names, once its variables are expanded
    program:NAME    the file that PATH gives
    variable:NAME
    package:NAME    the version of an installed distribution
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

from copilot.sources.ignored import is_system_file
from copilot.sources.stamps import ABSENT, UNKNOWN, Sighting, Stamp, content_of, look

Stamps = Mapping[str, Stamp]
"""The stamps of some sources, by label."""

_NEVER_SOURCES = ("__pycache__", ".git", ".arraynode")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_PASSWORD_IN_URL = re.compile(r"(://[^/:@\s]*):[^/@\s]*@")
_REMEMBERED = 10_000


class MadeFrom(NamedTuple):
    """The sources of one result."""

    shared: Stamps
    """The sources that other items may have too."""
    own: Stamps
    """The sources that the result's own item names."""

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """Read the JSON form of a `MadeFrom`. Raises ValueError for anything else."""
        try:
            shared, own = stored
            return cls(stamps_from_json(shared), stamps_from_json(own))
        except (TypeError, AttributeError) as error:
            raise ValueError("the sources are damaged") from error


def stamps_from_json(stored: Mapping[str, Any]) -> dict[str, Stamp]:
    return {label: Stamp(*each) for label, each in stored.items()}


def expanded(word: str, env: Mapping[str, str]) -> str:
    """Return a word of a script with its plain variables and its `~` replaced."""
    word = _VARIABLE.sub(lambda found: env.get(found[1] or found[2], ""), word)
    return env.get("HOME", "~") + word[1:] if word.startswith("~/") else word


def described(label: str) -> str:
    """Return a source's name in a user's words."""
    kind, _, name = label.partition(":")
    return f"the {kind} {name}" if kind in ("program", "variable", "package") else name or kind


class Observer:
    """Sees sources as a task in `cwd` with `env` would. Nothing in the folders `ours` is a source."""

    def __init__(self, cwd: str, env: Mapping[str, str], ours: Iterable[str] = ()) -> None:
        self.cwd, self._env = os.path.abspath(cwd), dict(env)
        self._skipped = {*_NEVER_SOURCES, *(folders := [os.path.abspath(each) for each in ours])}
        self._ours = tuple(f"{each}/" for each in folders)
        self._contents: dict[str, str] = {}
        """Digests of content by mark, so that a file that many items name is read once."""
        self._verdicts: dict[tuple[str, Stamp], Stamp | None] = {}

    def label_of(self, path: str, kind: str = "file") -> str:
        """Return a path's label, in which a path inside the tasks' folder is relative."""
        return f"{kind}:{self.relative(path)}"

    def relative(self, path: str) -> str:
        return "." if path == self.cwd else path.removeprefix(f"{self.cwd}/")

    def is_out_of_bounds(self, path: str) -> bool:
        """Whether a file is the system's or our own."""
        path = os.path.normpath(os.path.join(self.cwd, path))
        return path.startswith(self._ours) or is_system_file(path)

    def path_of(self, label: str) -> str:
        """Return a source's path, or "" for a source that is not a file, or a program that is not found."""
        kind, _, name = label.partition(":")
        if kind == "word":
            name = expanded(name, self._env)
        elif kind == "program" and "/" not in name:
            folders = (os.path.join(self.cwd, each) for each in os.get_exec_path(self._env))
            return shutil.which(name, path=os.pathsep.join(folders)) or ""
        return "" if kind in ("variable", "package") else name

    def look(self, label: str) -> Sighting:
        path = self.path_of(label)
        return self.look_at(path, label.startswith("tree:")) if path else Sighting(ABSENT.mark)

    def look_at(self, path: str, may_be_folder: bool) -> Sighting:
        path = os.path.join(self.cwd, path)
        return look(os.path.normpath(path), self._skipped) if may_be_folder else look(path)

    def with_content(self, sighting: Sighting) -> Stamp:
        if not (content := self._contents.get(sighting.mark)):
            if len(self._contents) >= _REMEMBERED:
                self._contents.clear()
            content = self._contents[sighting.mark] = content_of(sighting)
        return Stamp(sighting.mark, content)

    def stamp(self, label: str, like: Stamp = UNKNOWN) -> Stamp:
        """Stamp the source as it is now. A variable's digest reuses the salt of `like`, if there is one."""
        kind, _, name = label.partition(":")
        if kind == "variable":
            salt, value = like.content.partition(" ")[0] or os.urandom(8).hex(), self._env.get(name)
            value = value and _PASSWORD_IN_URL.sub(r"\1@", value)
            digest = hashlib.sha256(ascii((salt, value)).encode()).hexdigest()[:32]
            return Stamp("", f"{salt} {digest}")
        if kind == "package":
            from importlib import metadata

            with suppress(metadata.PackageNotFoundError):
                return Stamp("", metadata.version(name))
            return ABSENT
        return self.with_content(self.look(label))

    def confirmed(self, stamp: Stamp, sighting: Sighting) -> Stamp | None:
        """Return the stamp with its new mark, or None if the content differs. Equal marks need no read."""
        if stamp.mark and stamp.mark == sighting.mark:
            return stamp
        if stamp.content and (now := self.with_content(sighting)).content == stamp.content:
            return now
        return None

    def confirmed_label(self, label: str, stamp: Stamp) -> Stamp | None:
        """Do as `confirmed` does for any kind of source. Each answer stands until `forget_verdicts`."""
        if (label, stamp) not in self._verdicts:
            if label.startswith(("variable:", "package:")):
                verdict = stamp if stamp.content and self.stamp(label, stamp) == stamp else None
            else:
                verdict = self.confirmed(stamp, self.look(label))
            self._verdicts[label, stamp] = verdict
        return self._verdicts[label, stamp]

    def forget_verdicts(self) -> None:
        """Make `confirmed_label` look at each source again."""
        self._verdicts.clear()

    def changed(self, stamps: Stamps) -> list[str]:
        """Return the labels of the stamps that no longer hold."""
        return [label for label, stamp in stamps.items() if self.confirmed_label(label, stamp) is None]
