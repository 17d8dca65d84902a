"""The ways in which getting an image fails. An OSError is the node's own fault."""

from typing import Final

from instance_manager.common.errors import GimError

_REASON_LENGTH: Final = 200


class Unreachable(GimError):
    """The registry is down, busy or out of reach, so a later try may work."""


class UnusableHere(GimError):
    """This node cannot use the image, though another might."""


def plain(text: str) -> str:
    """Another program's words as one short line, with nothing in it that a terminal would obey."""
    kept = "".join(each if each.isprintable() else " " for each in text[: 10 * _REASON_LENGTH])
    return " ".join(kept.split())[:_REASON_LENGTH]
