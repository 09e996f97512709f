"""Writes values into an outputs folder, as a command would. This needs only the standard library."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from copilot.formats.types import PATHS, ValueType
from copilot.formats.values import checked, to_text


class UnwritableOutput(Exception):
    """The text is a short cause that names the output, and `__cause__` has the detail."""


def write_outputs(folder: str, values: Mapping[str, Any], types: Mapping[str, ValueType]) -> None:
    """Write the outputs, copying any files. The folder's reader reports an output that `values` lacks."""
    for name in filter(values.__contains__, types):
        try:
            _write(os.path.join(folder, name), checked(values[name], types[name]), types[name])
        except (FileNotFoundError, NotADirectoryError) as error:
            raise UnwritableOutput(f"output {name!r} is missing") from error
        except (PermissionError, shutil.Error, shutil.SpecialFileError) as error:
            raise UnwritableOutput(f"output {name!r} cannot be read") from error
        except ValueError as error:
            raise UnwritableOutput(f"output {name!r} is not {types[name].required.noun}") from error


def open_to_all(folder: str) -> None:
    """Let anyone change a folder's contents, since in a pod the task and the copilot are different users."""
    for path in (Path(folder), *Path(folder).rglob("*")):
        with suppress(OSError):
            if not path.is_symlink():
                path.chmod(path.stat().st_mode | (0o777 if path.is_dir() else 0o666))


def _write(path: str, value: Any, type: ValueType, *, with_suffix: bool = True) -> None:
    if value is None and type.kind == "optional":
        return
    type = type.required
    if not type.has_files:
        # The reader drops one byte order mark and one line end, which must not be the value's own.
        with open(path, "xb") as file:
            file.write(f"{to_text(value, type)}\r\n".encode("utf-8-sig"))
    elif type.kind not in PATHS:
        os.mkdir(path)
        for key, element in value.items() if type.kind == "map" else enumerate(value):
            _write(os.path.join(path, str(key)), element, type.element, with_suffix=type.kind == "list")
    elif os.path.isdir(value):
        shutil.copytree(value, path, symlinks=True)
    else:
        shutil.copy(value, path + "".join(PurePath(value).suffixes) if with_suffix else path)
