"""Decides for each error of the API server whether to wait or to fail, and what to tell the user."""

import re

from arraynode.kube.client import ApiError, NoLogin, Unreachable
from arraynode.kube.credentials import SLOW_PLUGIN
from copilot.limits.refusals import Refusal, RefusalKind

_OUT_OF_REACH = "the Kubernetes API server is out of reach"
_TOO_LARGE = ("request is too large", "larger than max")
_NOT_READY = "not yet ready to handle request"
_WEBHOOK_IS_DOWN = "failed calling webhook"


def read_error(error: Exception) -> Refusal:
    """Classify the failure of any request. Only a missing permission is a lasting refusal."""
    if isinstance(error, NoLogin):
        return Refusal(RefusalKind.LOGIN, f"{error}: log in again")
    if isinstance(error, Unreachable):
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return _outage(f"{_OUT_OF_REACH}: its certificate is not trusted")
        return _outage(SLOW_PLUGIN if str(error) == SLOW_PLUGIN else _OUT_OF_REACH)
    if not isinstance(error, ApiError):
        return _outage(f"the executor met an unexpected {type(error).__name__}")
    return _read_answer(error)


def _read_answer(error: ApiError) -> Refusal:
    if error.code == 429:
        return _outage("the Kubernetes API server asks for fewer requests")
    if error.is_login_refused:
        return Refusal(
            RefusalKind.LOGIN, "the Kubernetes API server does not accept the credentials: log in again"
        )
    if error.code == 403 and (right := re.search(r'cannot (\w+) resource "([^"]+)"', error.message)):
        namespace = re.search(r'in the namespace "([^"]+)"', error.message)
        where = f" in namespace {namespace[1]}" if namespace else ""
        return _lasting(f"no permission to {right[1]} {right[2]}{where}: grant it with a Role")
    if _NOT_READY in error.message:
        return Refusal(RefusalKind.DOUBTFUL, "the Kubernetes API server is not ready")
    if _WEBHOOK_IS_DOWN in error.message:
        return _outage("an admission webhook is out of reach")
    if error.code >= 500:
        return _outage(_OUT_OF_REACH)
    is_passing = error.code < 400 or error.code in (408, 409, 410)
    reason = f"the Kubernetes API server answers {error.code}"
    return Refusal(RefusalKind.OUTAGE if is_passing else RefusalKind.DOUBTFUL, reason)


def may_take_effect(error: ApiError | Unreachable) -> bool:
    """Whether a write that failed may land all the same."""
    if isinstance(error, Unreachable):
        return error.sent
    return error.code >= 500 and _WEBHOOK_IS_DOWN not in error.message


def read_create_error(error: ApiError | Unreachable, namespace: str) -> Refusal:
    """Classify a failure to create a pod. The caller handles AlreadyExists, which is no refusal."""
    if isinstance(error, Unreachable) or error.is_login_refused or _NOT_READY in error.message:
        return read_error(error)
    message = error.message
    if error.code == 413 or (error.code == 500 and any(sign in message for sign in _TOO_LARGE)):
        return _lasting("the pod is too large: shorten its command, variables or template")
    if "admission webhook" in message and error.code not in (403, 422, 429):
        # The server gives 400 to any denial that has no code of its own, such as a webhook's own trouble.
        return Refusal(RefusalKind.DOUBTFUL, "an admission webhook refuses the pod")
    if not error.reason and "admission webhook" not in message:
        # The API server always names a reason, so this answer came from a proxy.
        return read_error(error)
    if error.is_not_found:
        return _lasting(f"there is no namespace {namespace}: create it, or name another")
    if error.code == 403:
        return _read_forbidden(error, namespace)
    if error.code in (400, 422):
        # The server's message may quote a value, so the cause names only the field.
        fields = [cause["field"] for cause in error.details.get("causes", ()) if cause.get("field")]
        place = f"correct {fields[0]}" if fields else "check its options and template"
        return _lasting(f"the pod is invalid: {place}")
    return read_error(error)


def _read_forbidden(error: ApiError, namespace: str) -> Refusal:
    message = error.message
    if quota := re.search(r"(?:exceeded quota|status unknown for quota): ([^,\s]+)", message):
        return _outage(f"the quota {quota[1]} of namespace {namespace} is used up")
    if account := re.search(r"error looking up service account (\S+):", message):
        return _outage(f"the service account {account[1]} does not exist yet")
    if wanted := re.search(r"failed quota: (\S+): must specify ([^;]+)", message):
        return _lasting(f"the quota {wanted[1]} requires {wanted[2]}: set the pod's resources")
    if "because it is being terminated" in message:
        return _lasting(f"the namespace {namespace} is being deleted: name another")
    if level := re.search(r'violates PodSecurity "([^"]+)"', message):
        return _lasting(f"the pod violates Pod Security {level[1]}: set a securityContext in a template")
    if "cannot create resource" in message:
        return read_error(error)
    if "admission webhook" in message or "ValidatingAdmissionPolicy" in message:
        return _lasting("an admission policy refuses the pod: the item's error says why")
    return _lasting(f"the cluster refuses the pod: {message.partition('is forbidden: ')[2] or message}")


def _outage(reason: str) -> Refusal:
    return Refusal(RefusalKind.OUTAGE, reason)


def _lasting(reason: str) -> Refusal:
    return Refusal(RefusalKind.LASTING, reason)
