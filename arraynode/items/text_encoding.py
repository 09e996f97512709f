"""Detects the encoding of a user's text."""

import codecs
import math
import re
from collections.abc import Iterable

UTF_8 = "utf-8-sig"
WINDOWS_1252 = "cp1252"
NOT_WINDOWS_1252 = re.compile(
    rb"[\xc0-\xff]{4}|[\0\x81\x8d\x8f\x90\x9d]|[\xc2\xc3][\x80-\xbf]|\xe2\x80|\xef\xbb\xbf"
)
"""Bytes that rule out Windows-1252, whose accents stand among plain letters. A run of high bytes is another
alphabet, and a valid pair of them is UTF-8.
"""


def encoding_of(sample: bytes) -> str:
    """Return the encoding of a sample. If none fits, return UTF-8, whose reader then names the bad line."""
    if b"\0" not in sample and not first_fault([sample], UTF_8):
        return UTF_8
    from charset_normalizer import from_bytes

    if b"\0" in sample:
        # The sample may end inside a UTF-16 character, so it is cut after the last whole character with a
        # NUL.
        sample = sample[: (sample.rfind(0, 0, len(sample) // 2 * 2) | 1) + 1]
    candidates = ["ascii", "utf_8", "utf_16", WINDOWS_1252]
    # Nearly any bytes pass for Chinese in UTF-16, so a text with no BOM needs many NULs and a line break.
    if 4 * sample.count(0) > len(sample) and b"\n" in sample:
        candidates = ["utf_16", "utf_16_le", "utf_16_be"]
    match = from_bytes(sample, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False).best()
    return UTF_8 if match is None or match.encoding in ("ascii", "utf_8") else match.encoding


def first_fault(chunks: Iterable[bytes], encoding: str) -> tuple[int, bytes] | None:
    """Return the number of the first line that is invalid in the encoding, and the chunk with the fault."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in chunks:
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start), error.object
    return None
