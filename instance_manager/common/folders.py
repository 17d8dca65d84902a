"""Where things are kept unless the user says otherwise."""

from pathlib import Path
from urllib.parse import quote

import platformdirs


def data_folder(given: Path | None = None) -> Path:
    return (given or platformdirs.user_data_path("gim")).expanduser().absolute()


def default_store(folder: Path) -> str:
    return f"sqlite://{quote(str(folder.resolve() / 'store.db'))}"
