"""The rules that fields of several subjects have in common."""

from collections.abc import Mapping
from typing import Final

from google.protobuf.message import Message

from instance_manager.common import amounts
from instance_manager.state.limits.maxima import (
    MAX_NAME_LENGTH,
    MAX_SUBMISSIONS,
)
from instance_manager.state.limits.rules import (
    Many,
    Rule,
    clamped,
    cut,
    number,
    one_of,
    text,
    unchecked,
)
from instance_manager.state.tables import MAX_TEXT
from instance_manager.v1 import workload_pb2 as workload

TOO_MANY_WORKLOADS: Final = f"submit from 1 to {MAX_SUBMISSIONS:,} workloads at a time"
LAST_TIME: Final = 2**33 - 1  # in the year 2242
# About 3,000 years. People write such a time to mean "never", and it still makes a valid date.
AGES: Final = 10**11

# Something to look up or filter by. No stored name comes near this.
REFERENCE: Final = text(4_096)
WORD: Final = text(1_024)
PATH: Final = text(4_096)
REMARK: Final = cut(MAX_TEXT)
STATES: Final = Many(256, one_of(workload.Workload.State))
MODELS: Final = Many(256, text(256))
LABELS: Final = Many(10_000, text(65_536), keys=WORD)
WORKLOAD_LABELS: Final = Many(64, text(256), keys=text(MAX_NAME_LENGTH))
RESOURCE_COUNT: Final = number(0, amounts.MAX_RESOURCE_COUNT)
RESOURCE_NAME: Final = text(amounts.MAX_RESOURCE_NAME)
IDEMPOTENCY_KEY: Final = text(MAX_NAME_LENGTH).saying(
    f"an idempotency key may have at most {MAX_NAME_LENGTH} characters"
)
REPORTED_ID: Final = cut(MAX_NAME_LENGTH)
LOG_OFFSET: Final = clamped(0, 2**62)

ANY_NUMBER: Final = unchecked("any whole number of its type, as it is only compared or shown")
VERSION: Final = unchecked("any version; one that the store never issued matches nothing")
PAGE_SIZE: Final = unchecked("any count; more than a page holds means a full page")
# A submission can be large, so it is checked once, in the thread that goes on to use it.
ON_SUBMIT: Final = unchecked("within its own limits, which are checked as it is submitted")

PAGE: Final = {"page_size": PAGE_SIZE, "page_token": REFERENCE}

Limits = Mapping[type[Message], Mapping[str, Rule | Many]]
