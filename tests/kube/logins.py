"""Kubeconfigs whose user changes, as a new login changes it."""

import json

_PLUGIN = 'echo sesame >&2; while [ -e "$1" ]; do sleep 0.02; done; cat "$0"'
_VERSION = "client.authentication.k8s.io/v1"


def set_user(kubeconfig, user):
    config = json.loads(kubeconfig.read_text())
    config["users"][0]["user"] = user
    (new := kubeconfig.with_suffix(".new")).write_text(json.dumps(config))
    new.replace(kubeconfig)


class Plugin:
    """A credential plugin that prints `sesame` to stderr. It fails until it has something to `give`."""

    def __init__(self, folder):
        self.answer, self.hold = folder / "answer", folder / "hold"
        args = ["-c", _PLUGIN, str(self.answer), str(self.hold)]
        self.user = {"exec": {"apiVersion": _VERSION, "command": "sh", "args": args}}

    def give(self, **status):
        self.answer.write_text(
            json.dumps({"apiVersion": _VERSION, "kind": "ExecCredential", "status": status})
        )
