"""Where things are kept unless the user says otherwise."""

from pathlib import Path
from urllib.parse import quote

from instance_manager.common.errors import InvalidInput
from instance_manager.common.files import write_private


def data_folder(given: Path | None = None) -> Path:
    import platformdirs  # A client with GIM_CREDENTIALS never needs it.

    return full_path(given or platformdirs.user_data_path("gim"))


def full_path(path: Path) -> Path:
    """The absolute path, with any ~ expanded."""
    try:
        return path.expanduser().absolute()
    except FileNotFoundError:
        raise InvalidInput("the current folder has been deleted; change to another") from None
    except RuntimeError:
        raise InvalidInput(f"{path} names an unknown home folder; write the path in full") from None


def default_store(folder: Path) -> str:
    """The store that the folder's server last used, or else SQLite in the folder."""
    try:
        return (folder / "store.url").read_text().strip()
    except OSError:
        return f"sqlite://{quote(str(folder.resolve() / 'store.db'))}"


def remember_store(folder: Path, url: str) -> None:
    """After a move to another store, a forgotten flag must not bring back the old one."""
    if url and not url.startswith("memory:"):
        write_private(folder / "store.url", url.encode())
