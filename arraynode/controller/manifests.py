"""All that a cluster needs to run the controller: the CRDs, its rights and its Deployment."""

import copy
from collections.abc import Sequence
from typing import Any

from arraynode.controller.allowlist import Allowlist
from arraynode.controller.crds import crds as crds
from arraynode.controller.lease import LEASE_NAME
from arraynode.document.fields import GROUP

NAME = "arraynode-controller"
PORT = 8080

Json = dict[str, Any]

_RBAC = "rbac.authorization.k8s.io"
_USER = 65532


def _rule(group: str, resources: list[str], verbs: list[str]) -> Json:
    return {"apiGroups": [group], "resources": resources, "verbs": verbs}


# Server-side apply is a patch.
_WORK = [
    _rule(GROUP, ["arraynodes"], ["get", "list", "watch", "patch"]),
    _rule(GROUP, ["slotpools"], ["get", "list", "watch"]),
    _rule(GROUP, ["arraynodes/status", "slotpools/status"], ["patch"]),
    _rule("", ["pods"], ["create", "get", "list", "watch", "delete"]),
    _rule("", ["pods/log"], ["get"]),
    _rule("", ["events"], ["create"]),
]
# RBAC cannot limit `create` to a name.
_ELECTION = [
    _rule("coordination.k8s.io", ["leases"], ["create"]),
    _rule("coordination.k8s.io", ["leases"], ["get", "patch"]) | {"resourceNames": [LEASE_NAME]},
]


def manifests(
    *,
    namespace: str,
    image: str,
    allow_prefixes: Sequence[str],
    storage_secret: str | None = None,
    watch_namespace: str | None = None,
    replicas: int = 2,
) -> list[Json]:
    """In the order in which to apply them. The namespace itself is not among them."""
    Allowlist(allow_prefixes)  # A controller would refuse the same, and start over for ever.
    arguments = [word for prefix in allow_prefixes for word in ("--allow-prefix", prefix)]
    arguments += ["--namespace", watch_namespace] if watch_namespace else []
    arguments += ["--lease-namespace", namespace, "--copilot-image", image]
    arguments += ["--storage-secret", storage_secret] if storage_secret else []
    arguments += ["--port", str(PORT)]
    return [
        *crds(),
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": _metadata(NAME, namespace)},
        *_grant(NAME, _WORK, within=watch_namespace, account_namespace=namespace),
        *_grant(f"{NAME}-election", _ELECTION, within=namespace, account_namespace=namespace),
        _deployment(namespace, _container(image, arguments, storage_secret), replicas),
    ]


def _labels() -> Json:
    return {"app.kubernetes.io/name": NAME}


def _metadata(name: str, namespace: str | None) -> Json:
    return {"name": name, **({"namespace": namespace} if namespace else {}), "labels": _labels()}


def _grant(name: str, rules: list[Json], *, within: str | None, account_namespace: str) -> list[Json]:
    """A role and its binding, for one namespace or for all."""
    kind = "Role" if within else "ClusterRole"
    role = {
        "apiVersion": f"{_RBAC}/v1",
        "kind": kind,
        "metadata": _metadata(name, within),
        "rules": copy.deepcopy(rules),
    }
    binding = {
        "apiVersion": f"{_RBAC}/v1",
        "kind": f"{kind}Binding",
        "metadata": _metadata(name, within),
        "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": NAME, "namespace": account_namespace}],
    }
    return [role, binding]


def _deployment(namespace: str, container: Json, replicas: int) -> Json:
    pod = {
        "serviceAccountName": NAME,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": [{"name": "scratch", "emptyDir": {}}],
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": _metadata(NAME, namespace),
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": _labels()},
            "template": {"metadata": {"labels": _labels()}, "spec": pod},
        },
    }


def _container(image: str, arguments: list[str], storage_secret: str | None) -> Json:
    return {
        "name": "controller",
        "image": image,
        "command": ["arraynode", "controller"],
        # Kubernetes would read $(NAME) as a variable.
        "args": [word.replace("$", "$$") for word in arguments],
        **({"envFrom": [{"secretRef": {"name": storage_secret}}]} if storage_secret else {}),
        "ports": [{"name": "http", "containerPort": PORT}],
        "startupProbe": _probe("/healthz", period_seconds=2, failures=90),
        "livenessProbe": _probe("/healthz", period_seconds=10, failures=6),
        "readinessProbe": _probe("/readyz", period_seconds=5, failures=3),
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": "2Gi"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": "scratch", "mountPath": "/tmp"}],
    }


def _probe(path: str, *, period_seconds: int, failures: int) -> Json:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period_seconds,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }
