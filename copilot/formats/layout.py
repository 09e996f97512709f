"""Where things are under a map's prefix."""

from typing import Literal

from copilot.storage import join

OUTPUTS_FOLDER = "outputs"
"""An attempt's files are a level down, so that no output's name can be taken for a record or a log."""
STDOUT_FILE = "stdout.log"
SOURCES_FOLDER = ".sources"
WORKERS_FOLDER = ".workers"
PROGRAM_FILE = "program.pyz"
"""In a function's folder: the zipapp that a resident runs."""


def table_urls(prefix: str) -> tuple[str, str, str]:
    """The item table's header, rows and offset index."""
    return join(prefix, "items.json"), join(prefix, "items.rows"), join(prefix, "items.index")


def segments_folder(prefix: str) -> str:
    """The rows of an item table that grows."""
    return join(prefix, "items")


def task_url(prefix: str) -> str:
    return join(prefix, "task.json")


def function_folder(prefix: str, name: str) -> str:
    """Return the folder of a function's files, which its digest names, so it never changes under a job."""
    return f"{join(prefix, '.function')}/{name}"


def host_folder(prefix: str) -> str:
    """The lease and the latest status of a map that has not ended."""
    return join(prefix, ".host")


def sources_folder(prefix: str, renewal: str) -> str:
    """What the results of one of the map's tables were made from. The first table has no `renewal`."""
    return join(prefix, SOURCES_FOLDER, renewal or "first")


def results_url(prefix: str) -> str:
    return join(prefix, "results.jsonl")


def pieces_folder(prefix: str) -> str:
    """In a bucket, this holds the small records and logs of a map that runs on workers."""
    return join(prefix, "journal")


def orders_folder(prefix: str) -> str:
    return join(prefix, WORKERS_FOLDER, "orders")


def orders_url(prefix: str, worker: int) -> str:
    return join(orders_folder(prefix), str(worker))


def reports_folder(prefix: str) -> str:
    return join(prefix, WORKERS_FOLDER, "reports")


def report_url(prefix: str, worker: int, number: int) -> str:
    return join(reports_folder(prefix), f"{worker}-{number}")


def ending_url(prefix: str, worker: int) -> str:
    """The record of how a worker's job has failed."""
    return join(prefix, WORKERS_FOLDER, "endings", str(worker))


def worker_count_url(prefix: str) -> str:
    return join(prefix, WORKERS_FOLDER, "count.v1")


def item_prefix(prefix: str, index: int) -> str:
    return join(prefix, str(index))


def checkpoint_url(prefix: str, index: int) -> str:
    return join(item_prefix(prefix, index), "checkpoint.tar")


def checkpoint_folders(prefix: str) -> str:
    """Return the folder that holds each item's unpacked checkpoint, for a prefix on a disk."""
    return join(prefix, ".checkpoints")


def attempt_prefix(prefix: str, index: int, attempt: int) -> str:
    return join(prefix, str(index), str(attempt))


def commit_url(prefix: str, index: int, attempt: int) -> str:
    return join(attempt_prefix(prefix, index, attempt), "outputs.json")


def error_url(prefix: str, index: int, attempt: int) -> str:
    return join(attempt_prefix(prefix, index, attempt), "error.json")


def log_url(prefix: str, index: int, attempt: int, stream: Literal["stdout", "stderr"]) -> str:
    return join(attempt_prefix(prefix, index, attempt), f"{stream}.log")
