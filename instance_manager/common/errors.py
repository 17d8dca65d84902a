"""Errors whose message is one line for the user: the cause, then the next step."""


class GimError(Exception):
    """Base of the errors that gim raises on purpose, the store's aside."""


class InvalidInput(GimError, ValueError):
    """A request, flag or file is wrong. Nothing was stored."""


class NotFound(GimError):
    """No workload, node or log goes by that name."""


class AlreadyExists(GimError):
    """The name is taken."""


class Unauthenticated(GimError):
    """The token is missing, or the server does not know it."""


class PermissionDenied(GimError):
    """The token's role or owner does not allow the call."""


class WrongState(GimError):
    """The call makes no sense in the present state."""


class Conflict(GimError):
    """A compare-and-set found another version than it expected. Nothing was stored."""


class PermanentFailure(GimError):
    """An attempt cannot start, and no further attempt of the same work could."""


class Unavailable(GimError):
    """The server, its store or a node cannot be reached. Trying again may help."""
