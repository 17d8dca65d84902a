"""What a workload can wait for."""

import enum


class Wait(enum.StrEnum):
    """The cause of a wait. Only work that waits for room or a quota has a place in the queue."""

    ROOM = "room"
    QUOTA = "quota"
    ARRAY_LIMIT = "array-limit"
    RESTART_BACKOFF = "restart-backoff"
    # Its last attempt is still stopping, or storing its kept files.
    STOPPING = "stopping"
    START_TIME = "start-time"
    DEPENDENCY = "dependency"
    HELD = "held"
    # Such as being set aside. Its reason says what.
    OTHER = "other"
