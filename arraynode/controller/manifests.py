"""All that a cluster needs to run the controller: the CRDs, its rights and its Deployment."""

import copy
import json
from collections.abc import Sequence
from typing import Any

from arraynode.controller.allowlist import Allowlist
from arraynode.controller.crds import crds as crds
from arraynode.controller.lease import LEASE_NAME, check_name
from arraynode.document.fields import GROUP
from arraynode.executors.agents.config_file import read_settings
from arraynode.executors.kubernetes.template import literal

PORT = 8080

Json = dict[str, Any]

_RBAC = "rbac.authorization.k8s.io"
_AGENTS_FOLDER, _AGENTS_FILE = "/etc/arraynode", "agents.json"


def _rule(group: str, resources: list[str], verbs: list[str]) -> Json:
    return {"apiGroups": [group], "resources": resources, "verbs": verbs}


# Server-side apply needs the verb `patch`.
_WORK = [
    _rule(GROUP, ["arraynodes"], ["get", "list", "watch", "patch", "delete"]),
    _rule(GROUP, ["slotpools"], ["get", "list", "watch"]),
    _rule(GROUP, ["arraynodes/status", "slotpools/status"], ["patch"]),
    _rule("", ["pods"], ["create", "get", "list", "watch", "delete"]),
    _rule("", ["pods/log"], ["get"]),
    _rule("", ["events"], ["create"]),
]


def manifests(
    *,
    namespace: str,
    image: str,
    allow_prefixes: Sequence[str],
    storage_secret: str | None = None,
    watch_namespace: str | None = None,
    replicas: int = 2,
    name: str = LEASE_NAME,
    default_prefix: str | None = None,
    agents: str | None = None,
) -> list[Json]:
    """Return the manifests in the order in which to apply them. The namespace itself is not among them."""
    # These values are checked here, since a controller would refuse them and restart for ever.
    Allowlist([*allow_prefixes, *filter(None, [default_prefix])])
    check_name(name)
    arguments = [word for prefix in allow_prefixes for word in ("--allow-prefix", prefix)]
    arguments += ["--namespace", watch_namespace] if watch_namespace else []
    arguments += ["--lease-namespace", namespace, "--copilot-image", image]
    arguments += ["--storage-secret", storage_secret] if storage_secret else []
    arguments += ["--lease-name", name] if name != LEASE_NAME else []
    arguments += ["--default-prefix", default_prefix] if default_prefix else []
    arguments += ["--agents", f"{_AGENTS_FOLDER}/{_AGENTS_FILE}"] if agents else []
    arguments += ["--port", str(PORT)]
    account = _object("v1", "ServiceAccount", name, namespace)
    # A bare name could clash with one of the cluster's own roles, such as `admin`.
    role = name if name == LEASE_NAME else f"arraynode:controller:{name}"
    # RBAC cannot limit `create` to a name.
    election = [
        _rule("coordination.k8s.io", ["leases"], ["create"]),
        _rule("coordination.k8s.io", ["leases"], ["get", "patch"]) | {"resourceNames": [name]},
    ]
    service = {"selector": _labels(name), "ports": [{"name": "metrics", "port": PORT, "targetPort": "http"}]}
    budget = {"selector": {"matchLabels": _labels(name)}, "maxUnavailable": 1}
    container = _container(image, arguments, storage_secret)
    return [
        *crds(),
        _users_role("view", ["get", "list", "watch"], joins=["view", "edit", "admin"]),
        _users_role(
            "edit", ["create", "update", "patch", "delete", "deletecollection"], joins=["edit", "admin"]
        ),
        account,
        *_grant(role, _WORK, account["metadata"], within=watch_namespace),
        *_grant(f"{role}-election", election, account["metadata"], within=namespace),
        _object("v1", "Service", name, namespace, spec=service),
        _object("policy/v1", "PodDisruptionBudget", name, namespace, spec=budget),
        *([_agents_config(name, namespace, agents)] if agents else []),
        _deployment(name, namespace, container, replicas, has_agents=bool(agents)),
    ]


def _labels(name: str) -> Json:
    return {"app.kubernetes.io/name": name}


def _object(
    version: str, kind: str, name: str, namespace: str | None, labels: Json | None = None, **fields: object
) -> Json:
    place = {"namespace": namespace} if namespace else {}
    metadata = {"name": name, **place, "labels": dict(labels or _labels(name))}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def _users_role(name: str, verbs: list[str], *, joins: list[str]) -> Json:
    """Return a role for users. None may write a status, since the controller trusts what it finds there."""
    labels = {f"{_RBAC}/aggregate-to-{each}": "true" for each in joins}
    rules = [_rule(GROUP, ["arraynodes", "slotpools"], verbs)]
    return _object(f"{_RBAC}/v1", "ClusterRole", f"arraynode:{name}", None, labels, rules=rules)


def _grant(name: str, rules: list[Json], account: Json, *, within: str | None) -> list[Json]:
    """Return a role and its binding, for one namespace or all. `account` is a service account's metadata."""
    kind, labels = "Role" if within else "ClusterRole", account["labels"]
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": account["name"], "namespace": account["namespace"]}],
    }
    return [
        _object(f"{_RBAC}/v1", kind, name, within, labels, rules=copy.deepcopy(rules)),
        _object(f"{_RBAC}/v1", f"{kind}Binding", name, within, labels, **binding),
    ]


def _agents_config(name: str, namespace: str, path: str) -> Json:
    """Return a ConfigMap with only the agents' section, since the rest of a Helm file may hold secrets."""
    text = json.dumps({"agent-service": read_settings(path)}, indent=2, default=str)
    return _object("v1", "ConfigMap", name, namespace, data={_AGENTS_FILE: text})


def _deployment(name: str, namespace: str, container: Json, replicas: int, *, has_agents: bool) -> Json:
    pod: Json = {
        "serviceAccountName": name,
        "enableServiceLinks": False,
        # The user is the image's, unless the cluster gives one: OpenShift admits only ids of its own choice.
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
        "volumes": [{"name": "scratch", "emptyDir": {}}],
    }
    if has_agents:
        pod["volumes"].append({"name": "agents", "configMap": {"name": name}})
        container["volumeMounts"].append({"name": "agents", "mountPath": _AGENTS_FOLDER})
    template = {"metadata": {"labels": _labels(name)}, "spec": pod}
    spec = {"replicas": replicas, "selector": {"matchLabels": _labels(name)}, "template": template}
    return _object("apps/v1", "Deployment", name, namespace, spec=spec)


def _container(image: str, arguments: list[str], storage_secret: str | None) -> Json:
    return {
        "name": "controller",
        "image": image,
        "command": ["arraynode", "controller"],
        "args": list(map(literal, arguments)),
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
