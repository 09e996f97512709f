"""The command `report`: one HTML page that needs nothing else. It takes no lock."""

from pathlib import Path

from arraynode.cli.exits import write_all
from arraynode.cli.report.facts import gather_facts
from arraynode.cli.report.page import render
from arraynode.hosting.folder import RunFolder

_STDOUT = 1


def write_report(path: Path, target: Path) -> None:
    with RunFolder.open(path, offline=True) as folder:
        _check_target(folder, target)
        page = render(gather_facts(folder)).encode(errors="backslashreplace")
    if target == Path("-"):
        write_all(_STDOUT, page)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(page)


def _check_target(folder: RunFolder, target: Path) -> None:
    is_inside = any(
        target.resolve().is_relative_to(Path(home).resolve()) for home in (folder.path, folder.prefix)
    )
    if is_inside and target.exists() and target.suffix not in (".html", ".htm"):
        raise ValueError(f"{target} belongs to the run: give the report another name")
