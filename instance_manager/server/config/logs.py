"""The config file's `logs`."""

from typing import Annotated

from pydantic import Field

from instance_manager.common.yaml_files.models import Size, StrictModel
from instance_manager.state.limits.maxima import MAX_AMOUNT

_Limit = Annotated[Size, Field(le=MAX_AMOUNT)]


class LogsSection(StrictModel):
    """How much output the file store keeps. With 0 for either, it takes none."""

    max_per_attempt: _Limit = 64 * 2**20
    max_total: _Limit = 20 * 2**30
