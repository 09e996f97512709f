"""The commands `status` and `results`. They take no lock, so they work while the map runs."""

import json
import sys
from pathlib import Path

from arraynode.cli.summary import status_document, summarize
from arraynode.hosting.folder import RunFolder
from arraynode.report.results_csv import write_csv
from arraynode.storage.results import read_results


def print_status(path: Path, *, as_json: bool) -> None:
    with RunFolder.open(path, offline=True) as folder:
        # In this order, a runner that ends in between is not taken for one that was stopped.
        has_runner = folder.has_runner()
        status = folder.store.status()
        if as_json:
            print(json.dumps(status_document(folder, status, has_runner=has_runner)), flush=True)
        else:
            print(summarize(folder, status, has_runner=has_runner), flush=True)


def print_results(path: Path, *, as_csv: bool) -> None:
    with RunFolder.open(path) as folder:
        results = read_results(folder.spec, folder.store.status())
        # UTF-8 whatever the locale, with line ends as the format has them.
        with open(
            sys.stdout.fileno(), "w", encoding="utf-8", errors="surrogateescape", newline="", closefd=False
        ) as out:
            if as_csv:
                write_csv(folder.task, results, out)
            else:
                out.writelines(json.dumps(result.to_dict()) + "\n" for result in results)
