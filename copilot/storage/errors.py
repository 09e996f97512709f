"""What each error of a store means: wait, or fail and name the cause."""

import errno
import re
import traceback
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType

from copilot.errors import Error
from copilot.limits.refusals import Refusal, RefusalHistory, RefusalKind
from copilot.urls import azure_account, is_http, without_secrets

OUTAGE = Refusal(RefusalKind.OUTAGE, "storage is out of reach")

_LOGIN_CODES = {
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "InvalidTokenId",
    "RequestExpired",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
    # An answer with no body has only its status for a code.
    "400",
    "401",
    "403",
}
_PASSING_CODES = re.compile(
    "Throttl|SlowDown|RequestLimitExceeded|RequestTimeout|OperationAborted|ConditionalRequestConflict"
    "|IncompleteBody|BadDigest|XAmzContentSHA256Mismatch"
)
_PASSING_ERRNOS = {errno.EBUSY, errno.EIO, errno.EHOSTUNREACH, errno.ENETUNREACH}
# The drivers' errors are known by name, so that none has to be imported.
_PASSING_ERRORS = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "ResponseParserError",
    "ServiceRequestError",
    "ServiceResponseError",
    "TimeoutError",
}
_LOGIN_ERRORS = {"ClientAuthenticationError", "NoCredentialsError", "ProfileNotFound", "RefreshError"}
_GCS_CODES = {401: "401", 416: "InvalidRange"}
"""S3's codes for the statuses of Google's store, which has no codes of its own."""
_LOGIN_MODULES = ("botocore.credentials", "botocore.tokens")
_histories: defaultdict[str, RefusalHistory] = defaultdict(RefusalHistory)


class StorageUnavailable(OSError, Error):
    """Storage is out of reach or overloaded, or a login has expired, and so is worth waiting for."""

    reason = OUTAGE.reason
    """The cause, in words that quote no value."""
    bytes_moved = 0
    """How far a large transfer had come."""


class MustStartAgain(StorageUnavailable):
    """A transfer cannot go on: the object has changed, or the store has dropped the parts."""


class StorageRefused(PermissionError, Error):
    """The store has refused a request, and no wait will mend that."""

    reason = ""
    """The cause, with the store's code. `strerror` adds the store's own words, which may quote a value."""


class NoSuchBucket(PermissionError, Error):
    """The bucket does not exist. It is a PermissionError so that it never passes for a missing file."""


class MissingDriver(ValueError, Error):
    """The package that serves a URL's protocol is not installed."""


def note_login_has_worked(url: str) -> None:
    """Note that a login has worked, so that its refusal is waited for, at every URL that shares it."""
    _history(url).has_worked = True


def note_answered(url: str) -> None:
    _history(url).note_success()


def store_code(error: BaseException) -> str:
    return _answer(error)[1]


def refusal_of_status(status: int) -> Refusal:
    if status in (408, 429) or (status >= 500 and status != 501):
        return OUTAGE
    return Refusal(RefusalKind.LASTING, f"HTTP {status}")


def refusal_of(error: BaseException) -> Refusal | None:
    """Classify a store's error. Return None for a missing file, and for an error that is not the store's."""
    families = {family.__name__ for each in _causes(error) for family in type(each).__mro__}
    status, code = _answer(error)
    is_passing = refusal_of_status(status) is OUTAGE or _PASSING_CODES.search(code)
    if is_passing or families & _PASSING_ERRORS:
        return OUTAGE
    if code in _LOGIN_CODES or families & _LOGIN_ERRORS or _arose_in_login(error):
        return Refusal(
            RefusalKind.LOGIN, f"the credentials are absent or not valid ({code or type(error).__name__})"
        )
    if isinstance(error, FileNotFoundError):
        return None
    if status:
        return Refusal(RefusalKind.LASTING, code) if code else refusal_of_status(status)
    return OUTAGE if getattr(error, "errno", None) in _PASSING_ERRNOS else None


def translated(error: BaseException, url: str) -> OSError:
    shown = without_secrets(url)
    # aiohttp quotes the URL that it asked for.
    detail = str(error) if shown == url else type(error).__name__
    if store_code(error) in ("NoSuchBucket", "ContainerNotFound"):
        return NoSuchBucket(errno.ENOENT, f"no such bucket: {shown.split('/')[2]}", shown)
    if store_code(error) == "NoSuchUpload" or type(error).__name__ == "FileExpired":
        return MustStartAgain(f"{shown} has changed during its transfer")
    if refusal := refusal_of(error):
        return error_for(refusal, url, detail)
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such file or folder", shown)
    code = errno.EACCES if isinstance(error, PermissionError) else getattr(error, "errno", None)
    return OSError(code or errno.EIO, detail, shown)


def error_for(refusal: Refusal, url: str, detail: object) -> OSError:
    shown = without_secrets(url)
    if _history(url).is_final(refusal):
        refused = StorageRefused(errno.EACCES, f"{refusal.reason}: {detail}", shown)
        refused.reason = refusal.reason
        return refused
    if refusal.kind is not RefusalKind.LOGIN:
        return StorageUnavailable(f"{shown} is out of reach: {detail}")
    error = StorageUnavailable(f"{shown} waits for a new login: {refusal.reason}")
    error.reason = f"storage waits for a new login: {refusal.reason}"
    return error


def _history(url: str) -> RefusalHistory:
    """Return the history of a URL's login. Each protocol, web server and Azure account has its own."""
    if account := azure_account(url):
        return _histories[f"azure:{account}"]
    if is_http(url):
        return _histories[without_secrets(url).split("/")[2]]
    return _histories[url.partition("://")[0] if "://" in url else "file"]


def _answer(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status and the store's code, which the drivers keep only in an error's cause."""
    for each in _causes(error):
        if isinstance(response := getattr(each, "response", None), dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return status, str(response.get("Error", {}).get("Code") or status)
        # These are aiohttp's and Azure's names. Azure's code is a member of an enum, if the library knows it.
        for name in ("status", "status_code"):
            if isinstance(status := getattr(each, name, None), int):
                code = getattr(each, "error_code", None) or ""
                return status, getattr(code, "value", code)
    # gcsfs turns a 400, a 403 or a 412 into a built-in error, so only the raising frame has the status.
    for frame in _frames(error):
        if frame.f_globals.get("__name__") == "gcsfs.retry" and (status := frame.f_locals.get("status")):
            return status, _GCS_CODES.get(status, "")
    return 0, ""


def _arose_in_login(error: BaseException) -> bool:
    """Return whether loading credentials failed, which raises errors of any class, even FileNotFoundError."""
    return any(frame.f_globals.get("__name__", "").endswith(_LOGIN_MODULES) for frame in _frames(error))


def _frames(error: BaseException) -> Iterator[FrameType]:
    return (frame for each in _causes(error) for frame, _ in traceback.walk_tb(each.__traceback__))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        # adlfs turns any 409 to a write into FileExistsError, and names no cause.
        error = error.__cause__ or (error.__context__ if isinstance(error, FileExistsError) else None)
