"""The config file's `files`."""

import re
from pathlib import Path
from typing import Annotated, Final

from pydantic import Field, field_validator

from instance_manager.common.yaml_files.models import Duration, Size, StrictModel
from instance_manager.state.limits.maxima import MAX_AMOUNT

DEFAULT_MIN_FREE: Final = 2**30

_BUCKET_URL: Final = re.compile(r"s3://[\w.-]+(/[\w.-]+)*/?", re.ASCII)
_Limit = Annotated[Size, Field(le=MAX_AMOUNT)]
_Count = Annotated[int, Field(ge=1, le=10**7)]


class FilesSection(StrictModel):
    """Where uploads, kept files and logs are stored, and how much a user may store."""

    store: str = ""  # Default: `files` in the server's data folder.
    max_upload: _Limit = 2 * 2**30
    max_upload_files: _Count = 100_000
    max_keep: _Limit = 100 * 2**30
    max_keep_files: _Count = 100_000
    max_per_user: _Limit = 500 * 2**30
    min_free: _Limit = DEFAULT_MIN_FREE
    keep_unused: Duration = Field(default=2 * 3_600, ge=1)

    @field_validator("store")
    @classmethod
    def _check_store(cls, store: str) -> str:
        if store and not _BUCKET_URL.fullmatch(store) and not store.startswith("/"):
            raise ValueError(
                "write a folder's absolute path or s3://BUCKET/PREFIX, and give a bucket's "
                "credentials in the server's environment"
            )
        return store

    def location(self, data_dir: Path) -> str:
        return self.store or str(data_dir / "files")
