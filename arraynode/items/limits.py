"""The limits that several readers of items share."""

MAX_LINE_CHARS = 16 << 20
MAX_COLUMNS = 16_384
TITLE_ROWS = 20
MAX_JSON_BYTES = 128 << 20
MAX_UNPACKED_BYTES = 1 << 30
