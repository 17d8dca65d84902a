"""Commands that run a server or an agent in the foreground."""

from pathlib import Path
from typing import Annotated, Final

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
        "variable, where no process list shows it. [default: SQLite in the data folder]",
    ),
]
_Listen = Annotated[str, Option(metavar="HOST:PORT", help="TLS is used off loopback.")]
_Config = Annotated[Path | None, Option(metavar="FILE", help="The server's config file.")]
_NodeName = Annotated[str, Option("--name", help="The node's name. [default: the host's]")]
_FakeGpus = Annotated[str, Option(metavar="SPEC", help="Declare fake GPUs, as in H100:8.")]
_AllowUsers = Annotated[
    bool, Option("--allow-users", help="If not root, run everyone's work as this account.")
]


@app.command()
def up(
    data_dir: DataDir = None,
    listen: _Listen = DEFAULT_ADDRESS,
    store: Store = "",
    config: _Config = None,
    fake_gpus: _FakeGpus = "",
    name: _NodeName = "",
) -> None:
    """Run a server and one agent."""
    from instance_manager.cli import foreground

    server = foreground.server_settings(data_dir, listen, store, config)
    agent = foreground.agent_settings(data_dir, None, name=name, fake_gpus=fake_gpus)
    foreground.run(server, agent)


@app.command()
def server(
    data_dir: DataDir = None,
    listen: _Listen = DEFAULT_ADDRESS,
    store: Store = "",
    config: _Config = None,
) -> None:
    """Run a server. It writes admin.yaml and agent.yaml into its data folder."""
    from instance_manager.cli import foreground

    foreground.run(foreground.server_settings(data_dir, listen, store, config), None)


@app.command()
def agent(
    data_dir: DataDir = None,
    credentials: Annotated[
        Path | None, Option(metavar="FILE", help="A server's agent.yaml. [default: DIR/agent.yaml]")
    ] = None,
    name: _NodeName = "",
    fake_gpus: _FakeGpus = "",
    allow_users: _AllowUsers = False,
) -> None:
    """Offer this machine to a server, and run the work that it assigns."""
    from instance_manager.cli import foreground

    options = {"name": name, "fake_gpus": fake_gpus, "allow_users": allow_users}
    foreground.run(None, foreground.agent_settings(data_dir, credentials, **options))
