"""Runs Flyte's tasks as maps. This package needs the extra `flyte`."""

try:
    from arraynode.flyte.maps import FlyteMap
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] not in ("flyteidl", "google", "msgpack"):
        raise
    raise ModuleNotFoundError("Flyte tasks need an extra: pip install 'arraynode[flyte]'") from None

__all__ = ["FlyteMap"]
