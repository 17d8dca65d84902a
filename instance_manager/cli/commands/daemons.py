"""Commands that run a server or an agent in the foreground."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Final

import typer
from typer import Option

app = typer.Typer()

DEFAULT_ADDRESS: Final = "127.0.0.1:7171"

DataDir = Annotated[
    Path | None, Option(metavar="DIR", help="Where to keep state. [default: ~/.local/share/gim]")
]
Store = Annotated[
    str,
    Option(
        metavar="URL",
        envvar="GIM_STORE",
        show_default=False,
        help="sqlite:///PATH, redis://HOST or memory://. Give a URL with a password in the "
        "variable, where no process list shows it. [default: the last one used, or SQLite in "
        "the data folder]",
    ),
]
_Listen = Annotated[str, Option(metavar="HOST:PORT", help="TLS is used off loopback.")]
_Web = Annotated[
    str,
    Option(
        metavar="HOST:PORT",
        show_default=False,
        help="Serve the web page and /metrics here. TLS is used off loopback. [default: off]",
    ),
]
_Metrics = Annotated[
    str,
    Option(
        metavar="HOST:PORT",
        show_default=False,
        help="Serve only /metrics here. TLS is used off loopback. [default: off]",
    ),
]
_Config = Annotated[Path | None, Option(metavar="FILE", help="The server's config file.")]
_LogJson = Annotated[bool, Option("--log-json", help="Log one JSON object on each line.")]
_Credentials = Annotated[
    Path | None, Option(metavar="FILE", help="A server's agent.yaml. [default: DIR/agent.yaml]")
]


def _agent_flags(
    name: Annotated[str, Option("--name", help="The node's name. [default: the host's]")] = "",
    fake_gpus: Annotated[str, Option(metavar="SPEC", help="Declare fake GPUs: H100:8.")] = "",
    pool: Annotated[str, Option(metavar="NAME", help="The node's pool.")] = "",
    label: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Repeatable.")] = None,
    address: Annotated[str, Option(metavar="HOST", help="Where others reach this machine.")] = "",
    cpus: Annotated[str, Option(metavar="N", help="Offer this many CPUs.")] = "",
    memory: Annotated[str, Option(metavar="SIZE", help="Offer this much RAM.")] = "",
    resource: Annotated[
        list[str] | None, Option(metavar="NAME=N", help="Offer a named resource; repeatable.")
    ] = None,
    isolate: Annotated[
        list[str] | None,
        Option(metavar="gpus,memory,cpus", help="Enforce these claims, or `all`. [default: none]"),
    ] = None,
    gpu_reserve: Annotated[str, Option(metavar="SIZE", help="Keep free on each GPU.")] = "0",
    exclude_gpu: Annotated[
        list[str] | None, Option(metavar="INDEX|UUID", help="Do not offer this GPU; repeatable.")
    ] = None,
    ignore_process: Annotated[
        list[str] | None, Option(metavar="NAME", help="Ignore this program on a GPU; repeatable.")
    ] = None,
    ignore_xid: Annotated[
        list[str] | None, Option(metavar="N", help="Never quarantine for this Xid; repeatable.")
    ] = None,
    quarantine_xid: Annotated[
        list[str] | None, Option(metavar="N", help="Always quarantine for this Xid; repeatable.")
    ] = None,
    mps: Annotated[
        bool, Option("--mps", help="MPS runs here, so exclusive-process GPUs can be shared.")
    ] = False,
    artifact_dir: Annotated[
        list[Path] | None, Option(metavar="DIR", help="A folder of models; repeatable.")
    ] = None,
    apptainer: Annotated[
        Path | None, Option(metavar="FILE", help="Runs containers. [default: the one on PATH]")
    ] = None,
    allow_mount: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Containers may mount this; repeatable.")
    ] = None,
    scratch_dir: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Where jobs' scratch folders and copies go.", show_default=False
        ),
    ] = None,
    upload_cache: Annotated[str, Option(metavar="SIZE", help="Disk for cached uploads.")] = "10G",
    image_cache: Annotated[str, Option(metavar="SIZE", help="Disk for cached images.")] = "50G",
    insecure_registry: Annotated[
        list[str] | None, Option(metavar="HOST", help="A registry without TLS; repeatable.")
    ] = None,
    log_cap: Annotated[str, Option(metavar="SIZE", help="Output kept for an attempt.")] = "64M",
    probe_every: Annotated[str, Option(metavar="DURATION", help="Between GPU readings.")] = "5s",
    allow_users: Annotated[
        bool, Option("--allow-users", help="If not root, run everyone's work as this account.")
    ] = False,
) -> None:
    """Declare the flags that `up`, `agent` and `doctor` share. This is never called."""


def _with_agent_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Replace the command's `**flags` with the agent's flags, as Typer reads only signatures."""
    *own, _rest = inspect.signature(command).parameters.values()
    flags = [*own, *inspect.signature(_agent_flags).parameters.values()]
    command.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    command.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return command


@app.command()
@_with_agent_flags
def up(
    data_dir: DataDir = None,
    listen: _Listen = DEFAULT_ADDRESS,
    store: Store = "",
    config: _Config = None,
    web: _Web = "",
    metrics: _Metrics = "",
    gateway: Annotated[
        str,
        Option(
            metavar="HOST:PORT",
            show_default=False,
            help="Also run a gateway to services here. [default: off]",
        ),
    ] = "",
    gateway_certificate: Annotated[
        Path | None, Option(metavar="FILE", help="The gateway's, required off loopback.")
    ] = None,
    gateway_key: Annotated[Path | None, Option(metavar="FILE", help="That certificate's.")] = None,
    log_json: _LogJson = False,
    **flags: Any,
) -> None:
    """Run a server and one agent."""
    from instance_manager.cli import foreground
    from instance_manager.cli.commands.agent_flags import agent_settings

    agent = agent_settings(data_dir, None, flags)
    settings = foreground.server_settings(data_dir, listen, store, config, web, metrics)
    child = None
    if gateway:
        from instance_manager.cli.gateway_process import ChildGateway, Front

        front = Front(gateway, gateway_certificate, gateway_key, flag_prefix="--gateway-")
        child = ChildGateway(front, log_json)
    foreground.run(settings, agent, log_json, child)


@app.command()
def server(
    data_dir: DataDir = None,
    listen: _Listen = DEFAULT_ADDRESS,
    store: Store = "",
    config: _Config = None,
    web: _Web = "",
    metrics: _Metrics = "",
    log_json: _LogJson = False,
) -> None:
    """Run a server. It writes admin.yaml, agent.yaml and gateway.yaml into its data folder."""
    from instance_manager.cli import foreground

    settings = foreground.server_settings(data_dir, listen, store, config, web, metrics)
    foreground.run(settings, None, log_json)


@app.command()
@_with_agent_flags
def agent(
    data_dir: DataDir = None,
    credentials: _Credentials = None,
    log_json: _LogJson = False,
    **flags: Any,
) -> None:
    """Offer this machine to a server. It runs the work that the server assigns."""
    from instance_manager.cli import foreground
    from instance_manager.cli.commands.agent_flags import agent_settings

    foreground.run(None, agent_settings(data_dir, credentials, flags), log_json)


@app.command()
@_with_agent_flags
def doctor(data_dir: DataDir = None, credentials: _Credentials = None, **flags: Any) -> int:
    """Check this machine as an agent would see it. Safe beside a running agent."""
    from instance_manager.agent.doctor import diagnose
    from instance_manager.cli.commands.agent_flags import agent_settings
    from instance_manager.cli.output.gpus import print_diagnosis

    settings = agent_settings(data_dir, credentials, flags)
    diagnosis = diagnose(settings)
    print_diagnosis(settings.node_name, diagnosis)
    return int(not diagnosis.ok)
