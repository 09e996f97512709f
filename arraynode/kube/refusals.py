"""What each error of the API server means: wait, or fail and say what to do."""

import re

from attrs import frozen

from arraynode.kube.client import ApiError, Unreachable

_OUT_OF_REACH = "the Kubernetes API server is out of reach"
_TOO_LARGE = ("request is too large", "larger than max")
_WEBHOOK_IS_DOWN = "failed calling webhook"


@frozen
class Refusal:
    reason: str
    """In words that quote no value, and stay the same from try to try."""
    is_final: bool = False
    """No wait will mend it."""


def read_error(error: Exception) -> Refusal:
    """What the failure of any request means. Only a missing permission is final."""
    if isinstance(error, Unreachable):
        untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
        return Refusal(_OUT_OF_REACH + (": its certificate is not trusted" if untrusted else ""))
    if not isinstance(error, ApiError):
        return Refusal(f"the executor met an unexpected {type(error).__name__}")
    if error.code == 429:
        return Refusal("the Kubernetes API server asks for fewer requests")
    if error.code == 401:
        return Refusal("the Kubernetes API server does not accept the credentials: log in again")
    if error.code == 403:
        right = re.search(r'cannot (\w+) resource "([^"]+)"', error.message)
        namespace = re.search(r'in the namespace "([^"]+)"', error.message)
        what = " ".join(right.groups()) if right else "use pods"
        where = f" in namespace {namespace[1]}" if namespace else ""
        return _final(f"no permission to {what}{where}: grant it with a Role")
    if _WEBHOOK_IS_DOWN in error.message:
        return Refusal("an admission webhook is out of reach")
    return Refusal(_OUT_OF_REACH if error.code >= 500 else f"the Kubernetes API server answers {error.code}")


def may_take_effect(error: ApiError | Unreachable) -> bool:
    """Whether a write that failed may land all the same."""
    if isinstance(error, Unreachable):
        return error.sent
    return error.code >= 500 and _WEBHOOK_IS_DOWN not in error.message


def read_create_error(error: ApiError | Unreachable, namespace: str) -> Refusal:
    """What the failure to create a pod means. AlreadyExists is not a refusal."""
    if isinstance(error, Unreachable):
        return read_error(error)
    message = error.message
    if error.code == 413 or (error.code == 500 and any(sign in message for sign in _TOO_LARGE)):
        return _final("the pod is too large: shorten its command, variables or template")
    if error.code == 404:
        return _final(f"there is no namespace {namespace}: create it, or name another")
    if error.code == 403:
        return _read_forbidden(error, namespace)
    if error.code in (400, 422):
        # The server's message may quote a value, so the cause names only the field.
        fields = [cause["field"] for cause in error.details.get("causes", ()) if cause.get("field")]
        place = f"correct {fields[0]}" if fields else "check its options and template"
        return _final(f"the pod is invalid: {place}")
    return read_error(error)


def _read_forbidden(error: ApiError, namespace: str) -> Refusal:
    message = error.message
    if quota := re.search(r"(?:exceeded quota|status unknown for quota): ([^,\s]+)", message):
        return Refusal(f"the quota {quota[1]} of namespace {namespace} is used up")
    if account := re.search(r"error looking up service account (\S+):", message):
        return Refusal(f"the service account {account[1]} does not exist yet")
    if wanted := re.search(r"failed quota: (\S+): must specify ([^;]+)", message):
        return _final(f"the quota {wanted[1]} requires {wanted[2]}: set the pod's resources")
    if "because it is being terminated" in message:
        return _final(f"the namespace {namespace} is being deleted: name another")
    if level := re.search(r'violates PodSecurity "([^"]+)"', message):
        return _final(f"the pod violates Pod Security {level[1]}: set a securityContext in a template")
    if "cannot create resource" in message:
        return read_error(error)
    if "admission webhook" in message or "ValidatingAdmissionPolicy" in message:
        return _final("an admission policy refuses the pod: the item's error says why")
    return _final(f"the cluster refuses the pod: {message.partition('is forbidden: ')[2] or message}")


def _final(reason: str) -> Refusal:
    return Refusal(reason, is_final=True)
