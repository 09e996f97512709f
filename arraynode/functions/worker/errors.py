"""An exception on its way from a worker to the caller."""

import traceback


def describe(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()
