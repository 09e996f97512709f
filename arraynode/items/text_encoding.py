"""Which encoding a user's text has."""

import codecs
import math
import re
from collections.abc import Iterable

UTF_8 = "utf-8-sig"
WINDOWS_1252 = "cp1252"
NOT_WINDOWS_1252 = re.compile(
    rb"[\xc0-\xff]{4}|[\0\x81\x8d\x8f\x90\x9d]|[\xc2\xc3][\x80-\xbf]|\xe2\x80|\xef\xbb\xbf"
)
"""Western text has accents among plain letters. A run of them is another alphabet; a valid pair is UTF-8."""


def encoding_of(sample: bytes) -> str:
    """The encoding of a piece of text. Where none fits, it is UTF-8, whose reader then names the line."""
    if b"\0" not in sample and not first_fault([sample], UTF_8):
        return UTF_8
    from charset_normalizer import from_bytes

    if b"\0" in sample:
        # The sample may end inside a character of UTF-16, so it is cut after a whole one that has a NUL.
        sample = sample[: (sample.rfind(0, 0, len(sample) // 2 * 2) | 1) + 1]
    candidates = ["ascii", "utf_8", "utf_16", WINDOWS_1252]
    # Nearly any bytes pass for Chinese in UTF-16 with no mark, so that needs many NULs and a line break.
    if 4 * sample.count(0) > len(sample) and b"\n" in sample:
        candidates = ["utf_16", "utf_16_le", "utf_16_be"]
    match = from_bytes(sample, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False).best()
    return UTF_8 if match is None or match.encoding in ("ascii", "utf_8") else match.encoding


def first_fault(chunks: Iterable[bytes], encoding: str) -> tuple[int, bytes] | None:
    """The first line that is not valid in the encoding, and the piece of text that holds the fault."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in chunks:
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start), error.object
    return None
