"""The largest counts and sizes that gim accepts."""

from typing import Final

MAX_PARTS: Final = 2_000  # replicas times nodes; they all live in one record
MAX_GPUS_PER_NODE: Final = 128
MAX_GPUS_PER_WORKLOAD: Final = 32_000  # the record names each one
MAX_SUBMISSIONS: Final = 10_000  # an array's members count one each
MAX_DEPENDENCIES: Final = 1_000
MAX_SECONDS: Final = 100 * 365 * 86_400
MAX_LAYERS: Final = 4_000
MAX_NAME_LENGTH: Final = 128
MAX_REPORTED_ATTEMPTS: Final = 100_000
MAX_REPORTED_SERVICES: Final = 10_000
MAX_REQUESTS: Final = 1_000_000  # in flight or waiting, at one service
# Far above any machine, and far enough below 2**63 that sums and products of amounts are exact.
MAX_AMOUNT: Final = 2**50
# Of a whole message, with the fields that this release does not know: those are stored too.
MAX_SPEC_BYTES: Final = 256 * 2**10
MAX_ENVIRONMENT_BYTES: Final = 2**20
MAX_INVENTORY_BYTES: Final = 2**20

TOO_MANY_PARTS: Final = f"replicas times nodes may be at most {MAX_PARTS:,}"
