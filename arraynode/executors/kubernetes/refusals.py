"""What each error of the API server or of storage means: wait, or fail and say what to do."""

import re

from arraynode.core.jobs import Verdict
from arraynode.executors.kubernetes.endings import Delay, Ending
from arraynode.kube.client import ApiError, Unreachable
from copilot.storage import NoSuchBucket, StorageUnavailable

API_OUT_OF_REACH = "the Kubernetes API server is out of reach"
STORAGE_OUT_OF_REACH = "storage is out of reach"

_TOO_LARGE = ("request is too large", "larger than max")


def delay_for(error: Exception) -> Delay:
    """Why to wait, for an error that is to be waited out."""
    if isinstance(error, ApiError):
        return Delay(_passing_reason(error), error.retry_after_seconds)
    if isinstance(error, Unreachable):
        untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
        return Delay(API_OUT_OF_REACH + (": its certificate is not trusted" if untrusted else ""))
    if isinstance(error, StorageUnavailable):
        return Delay(STORAGE_OUT_OF_REACH)
    if isinstance(error, OSError):
        return Delay(f"records cannot be stored: {error.strerror or type(error).__name__}")
    return Delay(f"the executor met an unexpected {type(error).__name__}")


def _passing_reason(error: ApiError) -> str:
    if error.code == 429:
        return "the Kubernetes API server asks for fewer requests"
    if error.code == 401:
        return "the Kubernetes API server does not accept the credentials: log in again"
    if denial := denial_of(error):
        return denial.cause
    if "failed calling webhook" in error.message:
        return "an admission webhook is out of reach"
    return API_OUT_OF_REACH if error.code >= 500 else f"the Kubernetes API server answers {error.code}"


def denial_of(error: Exception) -> Ending | None:
    """The failure for a missing permission, if that is what the error is."""
    if not isinstance(error, ApiError) or error.code != 403:
        return None
    right = re.search(r'cannot (\w+) resource "([^"]+)"', error.message)
    namespace = re.search(r'in the namespace "([^"]+)"', error.message)
    what = " ".join(right.groups()) if right else "use pods"
    where = f" in namespace {namespace[1]}" if namespace else ""
    return _fatal(f"no permission to {what}{where}: grant it with a Role", error)


def read_refusal(error: ApiError, namespace: str) -> Ending | Delay:
    """What the refusal to create a pod means. AlreadyExists is not a refusal."""
    message = error.message
    if error.code == 413 or (error.code == 500 and any(sign in message for sign in _TOO_LARGE)):
        return _fatal("the pod is too large: shorten its command, variables or template", error)
    if error.code == 404:
        return _fatal(f"there is no namespace {namespace}: create it, or name another", error)
    if error.code == 403:
        return _read_forbidden(error, namespace)
    if error.code in (400, 422):
        # The server's message may quote a value, so the cause names only the field.
        fields = [cause["field"] for cause in error.details.get("causes", ()) if cause.get("field")]
        place = f"correct {fields[0]}" if fields else "check its options and template"
        return _fatal(f"the pod is invalid: {place}", error)
    return delay_for(error)


def _read_forbidden(error: ApiError, namespace: str) -> Ending | Delay:
    message = error.message
    if quota := re.search(r"(?:exceeded quota|status unknown for quota): ([^,\s]+)", message):
        return Delay(f"the quota {quota[1]} of namespace {namespace} is used up")
    if account := re.search(r"error looking up service account (\S+):", message):
        return Delay(f"the service account {account[1]} does not exist yet")
    if wanted := re.search(r"failed quota: (\S+): must specify ([^;]+)", message):
        return _fatal(f"the quota {wanted[1]} requires {wanted[2]}: set the pod's resources", error)
    if "because it is being terminated" in message:
        return _fatal(f"the namespace {namespace} is being deleted: name another", error)
    if level := re.search(r'violates PodSecurity "([^"]+)"', message):
        return _fatal(f"the pod violates Pod Security {level[1]}: set a securityContext in a template", error)
    if "cannot create resource" in message and (denial := denial_of(error)):
        return denial
    if "admission webhook" in message or "ValidatingAdmissionPolicy" in message:
        return _fatal("an admission policy refuses the pod: the item's error says why", error)
    return _fatal(f"the cluster refuses the pod: {message.partition('is forbidden: ')[2] or message}", error)


def storage_failure(error: Exception, prefix: str) -> Ending | None:
    """The failure for an error of storage, unless it is one to wait out."""
    if isinstance(error, NoSuchBucket):
        return _fatal(f"there is no bucket for {prefix}: create it, or name another", error)
    if isinstance(error, PermissionError):
        return _fatal(f"no permission to use {prefix}: check the storage credentials", error)
    if isinstance(error, FileNotFoundError):
        return _fatal(f"the map's items are missing from {prefix}", error)
    if isinstance(error, ValueError):
        return Ending(Verdict.PERMANENT, "its stored data is damaged", str(error))
    return None


def _fatal(cause: str, error: Exception) -> Ending:
    return Ending(Verdict.FATAL, cause, str(error))
