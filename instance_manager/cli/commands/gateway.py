"""The command that runs a gateway in the foreground."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

app = typer.Typer()


@app.command()
def gateway(
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="TLS is required off loopback.")
    ] = "127.0.0.1:7180",
    credentials: Annotated[
        Path | None,
        Option(metavar="FILE", help="With a gateway's or an admin's token. [default: your own]"),
    ] = None,
    certificate: Annotated[
        Path | None, Option(metavar="FILE", help="The TLS certificate chain, in PEM.")
    ] = None,
    key: Annotated[Path | None, Option(metavar="FILE", help="The certificate's key.")] = None,
    trusted_proxy: Annotated[
        list[str] | None,
        Option(metavar="IP[/BITS]", help="A proxy in front, which may end TLS; repeatable."),
    ] = None,
    url: Annotated[
        str, Option("--url", metavar="URL", help="Where callers reach it, for `gim show`.")
    ] = "",
    max_body: Annotated[str, Option(metavar="SIZE", help="The largest request body.")] = "32M",
    max_buffered: Annotated[
        str, Option(metavar="SIZE", help="Memory for request bodies. [default: 512M, or 2 bodies]")
    ] = "",
    max_connections: Annotated[int, Option(metavar="N", min=1, help="From all callers.")] = 10_000,
    max_waiting: Annotated[
        int, Option(metavar="N", min=0, help="Requests that wait for a replica.")
    ] = 2_000,
    max_wait: Annotated[str, Option(metavar="DURATION", help="For a ready replica.")] = "5m",
    caller_timeout: Annotated[
        str, Option(metavar="DURATION", help="For a caller who stalls in sending or reading.")
    ] = "30s",
    shutdown_timeout: Annotated[
        str, Option(metavar="DURATION", help="For open requests, after SIGTERM.")
    ] = "30s",
    log_json: Annotated[
        bool, Option("--log-json", help="Log one JSON object on each line.")
    ] = False,
    # From `gim up`: the socket to serve. The gateway then also ends when its input does.
    inherited_socket: Annotated[int | None, Option(hidden=True)] = None,
) -> None:
    """Serve all services and models at one HTTP address."""
    from instance_manager.cli import gateway_process as process
    from instance_manager.common.errors import InvalidInput
    from instance_manager.common.units import parse_duration, parse_size
    from instance_manager.gateway.limits import Limits

    body = parse_size(max_body)
    limits = Limits(
        body_bytes=body,
        buffer_bytes=parse_size(max_buffered) if max_buffered else max(512 * 2**20, 2 * body),
        connections=max_connections,
        waiting=max_waiting,
        wait_seconds=parse_duration(max_wait),
        caller_seconds=parse_duration(caller_timeout),
        shutdown_seconds=parse_duration(shutdown_timeout),
    )
    if limits.buffer_bytes < 2 * body:
        raise InvalidInput(
            "--max-buffered must be at least twice --max-body, as a caller gets half"
        )
    if not limits.caller_seconds:
        raise InvalidInput("--caller-timeout must be more than 0")
    front = process.Front(listen, certificate, key, trusted_proxy or [])
    process.run(front, url, limits, credentials, inherited_socket, log_json)
