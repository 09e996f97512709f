"""The labels that a resource passes on to its pods."""

import re

from arraynode.document.fields import GROUP
from arraynode.kube.client import Object

NAME_LABEL = f"{GROUP}/name"
_MAX_VALUE_LENGTH = 63
# These labels are not passed on: Services select pods by them, deployment tools claim or prune what has them,
# or they are our own.
_WITHHELD = re.compile(
    r"app|interruptible|app\.kubernetes\.io/(name|instance|managed-by)"
    r"|(.*\.)?(arraynode\.dev|argoproj\.io|fluxcd\.io|helm\.sh|k14s\.io|applyset\.kubernetes\.io)/.*"
)


def passed_on(metadata: Object) -> dict[str, str]:
    labels = {key: value for key, value in metadata.get("labels", {}).items() if not _WITHHELD.fullmatch(key)}
    return labels | {NAME_LABEL: metadata["name"][:_MAX_VALUE_LENGTH].rstrip(".-")}
