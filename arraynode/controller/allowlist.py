"""Which locations a resource may make the controller use."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

_URL = re.compile(r"([a-z][a-z0-9+.-]*)://([^/].*)")
_LOCAL_SCHEMES = ("file", "local")
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/]*|[^/]*:.*)@|\?.*=.*", re.DOTALL)


class Allowlist:
    """The prefixes that maps may use. Raises ValueError if any is not a plain URL of remote storage."""

    def __init__(self, prefixes: Iterable[str]) -> None:
        self._prefixes = [_segments(prefix) for prefix in prefixes]

    def check(self, url: str, namespace: str) -> None:
        """Raise ValueError unless the URL lies under a prefix. `s3://b/ab` is not under `s3://b/a`."""
        segments = _segments(url)
        prefixes = ([name.replace("{namespace}", namespace) for name in each] for each in self._prefixes)
        if not any(segments[: len(prefix)] == prefix for prefix in prefixes):
            raise _refusal(url, "it is under no --allow-prefix of the controller")


def _segments(url: str) -> list[str]:
    """Split a URL into its scheme and names. A URL that a file system could read differently is refused."""
    match = _URL.fullmatch(url)
    if not match or match[1] in _LOCAL_SCHEMES:
        raise _refusal(url, "the controller uses only remote URLs, such as s3://BUCKET/PATH")
    if "::" in url:
        raise _refusal(url, "`::` would chain file systems")
    # Some stores decode a path, or take a backslash for a slash.
    if {".", ".."} & set(re.split(r"[/\\]", unquote(match[2]))):
        raise _refusal(url, "it has a `.` or `..` segment")
    return [match[1], *match[2].removesuffix("/").split("/")]


def _refusal(url: str, why: str) -> ValueError:
    return ValueError(f"{_CREDENTIALS.sub('***', url)!r:.200} is not allowed: {why}")
