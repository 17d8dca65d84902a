"""Commands that copy a store to a file and back. They open the store itself, not the server."""

import contextlib
import getpass
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from instance_manager.cli.commands.daemons import DataDir, Store
from instance_manager.cli.connect import connect
from instance_manager.cli.output.render import say
from instance_manager.common.errors import GimError, InvalidInput
from instance_manager.common.units import format_size, plural

if TYPE_CHECKING:
    from instance_manager.server.files.backup import Copied

app = typer.Typer()

_File = Annotated[Path, Argument(metavar="FILE", show_default=False)]
_Files = Annotated[
    str,
    Option(
        "--files",
        metavar="FOLDER|URL",
        help="The file store, if it is neither the last leader's `files.store` nor in --data-dir.",
    ),
]


@app.command()
def backup(file: _File, data_dir: DataDir = None, store: Store = "", files: _Files = "") -> None:
    """Write the store to a new file, and its files to FILE.files, even while it is in use."""
    from gim_storage import open_storage
    from gim_storage.backup import write_backup
    from instance_manager.common.paths import data_folder, default_store
    from instance_manager.server.files.backup import check_location, copy_files

    if store.startswith("memory:"):
        raise InvalidInput("a store in memory cannot be backed up; use SQLite or Redis")
    check_location(files)
    with open_storage(store or default_store(data_folder(data_dir)), create=False) as storage:
        summary = write_backup(storage, file)
    say(f"wrote {plural(summary.entries, 'record')}, as of version {summary.version}, to {file}")
    if copied := copy_files(file, files, data_folder(data_dir), is_restore=False):
        _report(copied)
        if copied.incomplete:
            raise GimError(
                f"{_lacking(copied)}; if the file store is another, name it with --files or "
                "--data-dir, or else see `gim check`"
            )


@app.command()
def restore(
    file: _File,
    data_dir: DataDir = None,
    store: Store = "",
    files: _Files = "",
    partial: Annotated[
        bool, Option("--partial", help="Restore the records even if files are missing.")
    ] = False,
) -> None:
    """Fill an empty store from a backup. Do this before a server is started on it."""
    from gim_storage import open_storage
    from gim_storage.backup import restore_backup
    from instance_manager.common.files import lock_data_dir
    from instance_manager.common.paths import data_folder, default_store
    from instance_manager.server.files.backup import check_location, copy_files, has_cluster
    from instance_manager.state.restore_pause import restoring_writes

    if store.startswith("memory:"):
        raise InvalidInput("a store in memory ends with this command; restore to SQLite or Redis")
    check_location(files)
    folder = data_folder(data_dir)
    with (
        contextlib.nullcontext() if store else lock_data_dir(folder, "server"),
        open_storage(store or default_store(folder)) as storage,
    ):
        # Files go before the records that name them. A store in use is refused below.
        try:
            if not has_cluster(storage) and (copied := copy_files(file, files, folder, True)):
                _report(copied)
                if copied.incomplete:
                    raise GimError(f"{_lacking(copied)}; put {file}.files beside the backup")
        except GimError as error:
            if not partial:
                raise GimError(f"{error}, or restore without them by adding --partial") from None
            say(str(error).partition(";")[0])
        summary = restore_backup(file, storage, extra=restoring_writes())
    say(
        f"restored {plural(summary.entries, 'record')}; start the server, check `gim instances`, "
        "then let it launch and terminate machines with `gim resume`"
    )


def _report(copied: "Copied") -> None:
    if copied.trees or copied.log_objects:
        say(
            f"{copied.target} has the logs and {plural(copied.trees, 'set')} of uploaded or kept "
            f"files, for which {format_size(copied.new_bytes)} were copied"
        )
    if copied.unreadable:
        say(f"the record {copied.unreadable[0]} is damaged, so any files of its own are left out")
    if not copied.has_all_logs:
        say(f"some logs could not be copied from {copied.source}")


def _lacking(copied: "Copied") -> str:
    ids = list(dict.fromkeys(copied.incomplete))
    return (
        f"{copied.source} lacks files of {plural(len(ids), 'workload')} "
        f"({', '.join(ids[:10])}{', ...' * (len(ids) > 10)})"
    )


@app.command()
def resume(
    store: Annotated[str, Option(metavar="URL", help="Open this store, with no server.")] = "",
) -> None:
    """Let a restored store launch and terminate machines, and delete unused files, again."""
    if store:
        from gim_storage import open_storage
        from instance_manager.state import restore_pause

        with open_storage(store, create=False) as storage:
            was_paused = restore_pause.resume(storage, getpass.getuser(), time.time())
    else:
        with connect() as client:
            was_paused = client.resume()
    say("resumed" if was_paused else "the store was not paused")
