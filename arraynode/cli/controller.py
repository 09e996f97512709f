"""The command `controller`."""

from typing import Any

import click

from arraynode.cli.exits import Exit

_seconds = click.FloatRange(min=0, max=3600, min_open=True)


@click.command(context_settings={"show_default": True})
@click.option(
    "--allow-prefix", "allow_prefixes", metavar="URL", multiple=True, help="Where maps may read and write."
)
@click.option("--default-prefix", metavar="URL", help="Where the results of maps that name no prefix go.")
@click.option("--namespace", metavar="NAME", help="Serve only this namespace.  [default: all]")
@click.option("--context", metavar="NAME", help="The kubeconfig's context.")
@click.option("--copilot-image", metavar="IMAGE", help="The copilot's image, for maps that name none.")
@click.option(
    "--storage-secret", metavar="NAME", help="The Secret with the S3 keys, for maps that name none."
)
@click.option("--spot-selector", metavar="LABEL=VALUE", multiple=True, help="A label of spot nodes.")
@click.option("--spot-toleration", metavar="TAINT", multiple=True, help="A taint of spot nodes.")
@click.option("--agents", metavar="FILE", help="The agents that maps may use.")
@click.option(
    "--address", default="0.0.0.0", metavar="IP", help="The address of /healthz, /readyz and /metrics."
)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8080, metavar="N", help="The port of those endpoints."
)
@click.option("--workers", type=click.IntRange(1, 32), default=8, metavar="N", help="Reconcile N at once.")
@click.option("--lease-namespace", metavar="NAME", help="Where the Lease is.  [default: --namespace, or own]")
@click.option(
    "--lease-name", default="arraynode-controller", metavar="NAME", help="The Lease that replicas share."
)
@click.option(
    "--lease-duration",
    type=_seconds,
    default=15,
    metavar="SECONDS",
    help="How long other replicas wait for a silent leader.",
)
@click.option(
    "--renew-deadline", type=_seconds, default=10, metavar="SECONDS", help="A renewal lasts this long."
)
@click.option(
    "--retry-period", type=_seconds, default=2, metavar="SECONDS", help="The time between renewals."
)
def controller(
    spot_selector: tuple[str, ...],
    spot_toleration: tuple[str, ...],
    lease_duration: float,
    renew_deadline: float,
    retry_period: float,
    **flags: Any,
) -> int:
    """Run the ArrayNode resources of a cluster, until SIGTERM."""
    import logging

    from arraynode.cli.signals import interruptions_deferred
    from arraynode.cli.spellings import pairs, tolerations
    from arraynode.controller.controller import Controller, Options
    from arraynode.controller.lease import LeaseTimings

    options = Options(
        spot_node_selector=pairs("--spot-selector", spot_selector, "=", "VALUE"),
        spot_tolerations=tolerations("--spot-toleration", spot_toleration),
        lease=LeaseTimings(
            duration_seconds=lease_duration, renew_deadline_seconds=renew_deadline, retry_seconds=retry_period
        ),
        **flags,
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    log = logging.getLogger("arraynode")
    log.setLevel(logging.INFO)
    if not options.allow_prefixes:
        log.warning("there is no --allow-prefix, so every map will be refused")
    try:
        # A controller is slow to make. A signal that was deferred meanwhile would let it take the Lease.
        replica = Controller(options)
        with interruptions_deferred() as sleep, replica as running:
            while running.is_healthy:
                sleep(0.1)
    except KeyboardInterrupt:
        return Exit.OK
    return Exit.FAILED
