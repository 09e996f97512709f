"""What can be told from the text of a URL."""

import re


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def without_secrets(url: str) -> str:
    """Return a URL without its login or HTTP query, which may be a signature. In a bucket, `?` is text."""
    if is_http(url):
        return re.sub("(?<=://)[^/]*@", "", re.split("[?#]", url)[0], count=1)
    return re.sub(r"^(\w+://)[^/:]*:[^/]*@", r"\1", url)


def azure_account(url: str) -> str | None:
    """The account in a URL such as abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH."""
    found = re.match(r"(?:az|abfss?)://(?:[^/@]*@)?([^/@]+)\.(?:dfs|blob)\.core\.windows\.net(?:/|$)", url)
    return found[1] if found else None
