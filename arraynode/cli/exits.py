"""How a command ends: its exit code."""

import enum
import errno

_DISK_TROUBLE = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO}


class Exit(enum.IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    INTERRUPTED = 130

    @classmethod
    def of(cls, error: ValueError | OSError) -> "Exit":
        return cls.FAILED if isinstance(error, OSError) and error.errno in _DISK_TROUBLE else cls.BAD_INPUT
