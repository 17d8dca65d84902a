"""Holding a message to the limits of its fields.

Nearly every message is within them, so the first look is quick: it reads only the fields that are
set, and builds nothing. Only a message that fails it is read again, to be mended or refused.
"""

from collections.abc import Callable, Mapping
from typing import Any, Final, TypeVar

from google.protobuf.message import Message

from instance_manager.common.errors import InvalidInput
from instance_manager.state.limits.fields import LIMITS
from instance_manager.state.limits.rules import NESTED, Many, Rule
from instance_manager.state.tables import copy_of

M = TypeVar("M", bound=Message)
_Test = Callable[[Any], bool]

# Checking this many entries takes about a millisecond.
_QUICK_ENTRIES: Final = 256


def within_limits(message: M) -> M:
    """The message itself if it is within its limits, or else a copy that is cut or clamped to them.

    Raises InvalidInput for a field that may not be mended. The error never quotes a value, which
    could be a secret.
    """
    if _holds(message):
        return message
    _enforce(draft := copy_of(message), "")
    return draft


def is_quick_to_check(message: Message) -> bool:
    """Whether the message has so few entries that an event loop can afford to check it."""
    lists = _CHECKED_LISTS.get(type(message), ())
    return all(len(getattr(message, name)) <= _QUICK_ENTRIES for name in lists)


def _holds(message: Message) -> bool:
    for field, value in message.ListFields():
        if (test := _TESTS.get(field)) and not test(value):
            return False
    return True


def _test_of(rule: Rule | Many) -> _Test | None:
    if isinstance(rule, Rule):
        return _holds if rule is NESTED else rule.holds
    most, each, key = rule.most, _test_of(rule.each), rule.keys and rule.keys.holds
    if key:
        value = each or (lambda _: True)
        return lambda pairs: len(pairs) <= most and all(key(k) and value(pairs[k]) for k in pairs)
    if not each:
        return lambda entries: len(entries) <= most
    # A slice is read three times as quickly as the field itself.
    return lambda entries: len(entries) <= most and all(map(each, entries[:]))


# By the field's descriptor. A field with nothing to check has no entry.
_TESTS: Final[Mapping[Any, _Test]] = {
    kind.DESCRIPTOR.fields_by_name[name]: test
    for kind, rules in LIMITS.items()
    for name, rule in rules.items()
    if (test := _test_of(rule))
}
_CHECKED_LISTS: Final = {
    kind: [name for name, rule in rules.items() if isinstance(rule, Many) and _test_of(rule.each)]
    for kind, rules in LIMITS.items()
}


def _enforce(draft: Message, prefix: str) -> None:
    for field, value in draft.ListFields():
        if not (test := _TESTS.get(field)) or test(value):
            continue
        rule, path = LIMITS[type(draft)][field.name], prefix + field.name
        if isinstance(rule, Many):
            _enforce_entries(value, rule, path)
        elif rule is NESTED:
            _enforce(value, f"{path}.")
        else:
            setattr(draft, field.name, _mended(value, rule, f"`{path}`"))


def _enforce_entries(entries: Any, rule: Many, path: str) -> None:
    if len(entries) > rule.most:
        if not rule.is_cut:
            raise InvalidInput(rule.message or f"`{path}` may have at most {rule.most:,} entries")
        del entries[rule.most :]
    if rule.keys:
        for key in entries:
            _mended(key, rule.keys, f"each key of `{path}`")
            if rule.each is NESTED:
                _enforce(entries[key], f"{path}[].")
            else:
                _mended(entries[key], rule.each, f"each value of `{path}`")
    elif rule.each is NESTED:
        for position, entry in enumerate(entries):
            _enforce(entry, f"{path}[{position}].")
    else:
        entries[:] = [_mended(entry, rule.each, f"each of `{path}`") for entry in entries]


def _mended(value: Any, rule: Rule, what: str) -> Any:
    if not rule.holds or rule.holds(value):
        return value
    if not rule.mend:
        raise InvalidInput(rule.message or f"{what} must be {rule.limit}")
    return rule.mend(value)
