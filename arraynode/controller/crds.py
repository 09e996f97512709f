"""The CustomResourceDefinitions, generated from the classes of the document."""

import json

from arraynode.document.fields import (
    GROUP,
    TASK_FIELDS,
    VERSION,
    MapDocumentSpec,
    MapDocumentStatus,
    PoolSpec,
    PoolStatus,
)
from arraynode.document.schema import UNTYPED, Schema, schema_of

_STEERING = (
    "parallelism",
    "suspend",
    "abort",
    "abortItems",
    "retry",
    "retryOnly",
    "retryForce",
    "activeDeadlineSeconds",
    "ttlSecondsAfterFinished",
)
MUTABLE = (*_STEERING, *TASK_FIELDS)

_THRESHOLD_RULE = {
    "rule": "!(has(self.minSuccesses) && has(self.minSuccessRatio))",
    "message": "give minSuccesses or minSuccessRatio, not both",
}
_COMMAND_RULE = {"rule": "has(self.command) || has(self.agent)", "message": "spec.command is missing"}


def crds() -> list[Schema]:
    spec = schema_of(MapDocumentSpec)
    rules = [_fixed(name, field) for name, field in spec["properties"].items() if name not in MUTABLE]
    rules += [_THRESHOLD_RULE, _COMMAND_RULE]
    maps = _crd(
        "ArrayNode",
        "One task over N items, with N results in order.",
        {"spec": {**spec, "x-kubernetes-validations": rules}, "status": _status_schema(MapDocumentStatus)},
        shown=["status.phase", "status.progress", "status.failed"],
        wide=["status.running", "spec.parallelism", "spec.pool", "status.waiting", "status.reason"],
    )
    pools = _crd(
        "SlotPool",
        "A number of slots that several maps share fairly.",
        {"spec": schema_of(PoolSpec), "status": _status_schema(PoolStatus)},
        shown=["spec.capacity", "status.used"],
        wide=[],
    )
    maps["spec"]["names"]["shortNames"] = ["an"]
    maps["spec"]["versions"][0]["selectableFields"] = [{"jsonPath": ".status.phase"}]
    # In this copy no part is shared, so a caller may change it and its YAML needs no anchors.
    return list(json.loads(json.dumps([maps, pools])))


def _fixed(name: str, schema: Schema) -> Schema:
    """Return the rule that forbids a change of the field. The rule sits on the spec, since a rule on the
    field would not run when the field is added or removed.
    """
    # CEL's type checker does not know a field whose values have no type, so `dyn` leaves it to run time.
    is_open = UNTYPED in schema.get("additionalProperties", {})
    new, old = (f"dyn({spec}).{name}" if is_open else f"{spec}.{name}" for spec in ("self", "oldSelf"))
    return {
        "rule": f"has({new}) ? has({old}) && {new} == {old} : !has({old})",
        "fieldPath": f".{name}",
        "message": f"cannot change: only {', '.join(MUTABLE)} can",
    }


def _status_schema(cls: type) -> Schema:
    """Return a status's schema without defaults, which the API server would add to what we wrote."""

    def without_defaults(schema: Schema) -> Schema:
        return {
            key: without_defaults(value) if isinstance(value, dict) else value
            for key, value in schema.items()
            if key != "default"
        }

    return without_defaults(schema_of(cls))


def _crd(kind: str, description: str, parts: Schema, *, shown: list[str], wide: list[str]) -> Schema:
    plural = f"{kind.lower()}s"
    columns = [
        *(_column(parts, path, priority=0) for path in shown),
        *(_column(parts, path, priority=1) for path in wide),
        {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    ]
    schema = {"type": "object", "description": description, "required": ["spec"], "properties": parts}
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": columns,
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "listKind": f"{kind}List", "plural": plural, "singular": kind.lower()},
            "versions": [version],
        },
    }


def _column(parts: Schema, path: str, *, priority: int) -> Schema:
    part, name = path.split(".")
    kind = parts[part]["properties"][name]["type"]
    return {"name": name.capitalize(), "type": kind, "jsonPath": f".{path}", "priority": priority}
