"""Reads a pod's plan of version 1. A pod that an earlier release created may pull a newer image."""

import os


def fields_in_environment() -> dict[str, object]:
    """Version 1 kept these fields of the plan in variables of the copilot's container."""
    return {
        "uid": os.environ.get("ARRAYNODE_MAP_UID") or None,
        "follows_success": bool(os.environ.get("ARRAYNODE_FOLLOWS_SUCCESS")),
    }
