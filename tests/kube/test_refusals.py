import pytest

from arraynode.kube.client import ApiError
from arraynode.kube.refusals import read_create_error
from copilot.limits.refusals import Refusal, RefusalKind
from tests.kube.api_server import CAPTURED, captured_error

TOO_LARGE = "the pod is too large: shorten its command, variables or template"
ERRORS = {
    "403-namespace-terminating": "the namespace demo is being deleted: name another",
    "403-quota-exceeded": Refusal(RefusalKind.OUTAGE, "the quota quota of namespace demo is used up"),
    "403-quota-must-specify": "the quota quota requires requests.cpu for: primary: set the pod's resources",
    "403-rbac": "no permission to create pods in namespace demo: grant it with a Role",
    "404-not-found": "there is no namespace demo: create it, or name another",
    "409-conflict": Refusal(RefusalKind.OUTAGE, "the Kubernetes API server answers 409"),
    "413-too-large-3.2mb": TOO_LARGE,
    "422-annotations-too-long": "the pod is invalid: correct metadata.annotations",
    "422-invalid-pod-name": "the pod is invalid: correct metadata.name",
    "500-too-large-1.6mb": TOO_LARGE,
    "500-too-large-2.5mb": TOO_LARGE,
}
# These are no refusals. The tests of the executor and of the watch use them.
OTHERS = {"409-already-exists", "410-gone-on-watch"}


def meaning(code, status):
    refusal = read_create_error(ApiError(code, status), "demo")
    return refusal.reason if refusal.kind is RefusalKind.LASTING else refusal


@pytest.mark.parametrize("name", sorted({path.stem for path in (CAPTURED / "api-errors").iterdir()} - OTHERS))
def test_each_captured_error_waits_or_fails_the_map(name):
    assert meaning(*captured_error(name)) == ERRORS[name]


@pytest.mark.parametrize(
    ("code", "message", "expected"),
    [
        (
            429,
            "Too many requests",
            Refusal(RefusalKind.OUTAGE, "the Kubernetes API server asks for fewer requests"),
        ),
        (
            500,
            "etcdserver: leader changed",
            Refusal(RefusalKind.OUTAGE, "the Kubernetes API server is out of reach"),
        ),
        (
            500,
            'failed calling webhook "w": EOF',
            Refusal(RefusalKind.OUTAGE, "an admission webhook is out of reach"),
        ),
        (
            403,
            'admission webhook "w" denied TOKEN=abc',
            "an admission policy refuses the pod: the item's error says why",
        ),
        (400, 'cannot unmarshal "abc"', "the pod is invalid: check its options and template"),
    ],
)
def test_other_errors_are_told_in_stable_words_that_quote_no_value(code, message, expected):
    assert meaning(code, {"reason": "Any", "message": message}) == expected


@pytest.mark.parametrize(
    ("code", "status", "kind"),
    [
        (401, {}, RefusalKind.LOGIN),
        (
            403,
            {"reason": "Forbidden", "message": 'User "system:anonymous" cannot create resource "pods"'},
            RefusalKind.LOGIN,
        ),
        (
            403,
            {"reason": "Forbidden", "message": "is forbidden: not yet ready to handle request"},
            RefusalKind.DOUBTFUL,
        ),
        (400, {"message": 'admission webhook "w" denied the request: try later'}, RefusalKind.DOUBTFUL),
        (
            404,
            {"reason": "NotFound", "message": "the server could not find the requested resource"},
            RefusalKind.DOUBTFUL,
        ),
        *[(code, {}, RefusalKind.DOUBTFUL) for code in (400, 403, 404)],
    ],
)
def test_a_refusal_that_may_pass_is_not_lasting(code, status, kind):
    assert meaning(code, status).kind is kind
