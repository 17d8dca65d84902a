"""Spoiling one field of a message, with a value at or past its limit or its type's."""

import math

from google.protobuf.descriptor import FieldDescriptor as Field

from instance_manager.state.limits.fields import LIMITS
from instance_manager.state.limits.rules import Many

RANGES = {
    Field.CPPTYPE_INT32: (-(2**31), 2**31 - 1),
    Field.CPPTYPE_UINT32: (0, 2**32 - 1),
    Field.CPPTYPE_INT64: (-(2**63), 2**63 - 1),
    Field.CPPTYPE_UINT64: (0, 2**64 - 1),
}
FLOATS = (math.nan, math.nan, math.inf, -math.inf, 1.7e308, -1.7e308, 5e-324, -1.0, 0.0, 1e18)
TEXTS = ("", " ", "\0", "a\0b", "\n", "\x1b[2J", "../..", "a/b c", "=", "%s{}", '"\\', "0", "1_")
TEXTS += ("1_1_1", "9" * 128, "-1", "²", "٣", "\u2028", "<script>", "1:", "٣:1", "9" * 18 + ":")
# The tag of field 1999, which no message has. Its length follows, here always in three bytes.
UNKNOWN_TAG = b"\xfa\x7c"


def is_map(field):
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def is_repeated(message, field):
    return hasattr(getattr(message, field.name), "extend")


def add_unknown_field(message, size):
    length = bytes([size & 0x7F | 0x80, size >> 7 & 0x7F | 0x80, size >> 14])
    message.MergeFromString(UNKNOWN_TAG + length + bytes(size))


def spoil(message, rng, most_entries):
    """Edits one field, at any depth. A repeated field gets at most `most_entries` new entries."""
    fields = message.DESCRIPTOR.fields
    if not fields or rng.random() < 0.04:
        return add_unknown_field(message, rng.choice((1, 30_000, 250_000, 2**20 + 1)))
    # Most fields are inside the few that hold messages.
    weights = [min(40, len(f.message_type.fields) * 4) if f.message_type else 1 for f in fields]
    (field,) = rng.choices(fields, weights)
    rule, value = LIMITS[type(message)][field.name], getattr(message, field.name)
    each = rule.each if isinstance(rule, Many) else rule
    edges = (rule.most, rule.most + 1) if isinstance(rule, Many) else (most_entries,)
    count = min(rng.choice((1, 1, 1, 3, *edges)), most_entries)
    room = 2**21 // count  # for each entry
    if is_map(field):
        key_field, entry_field = field.message_type.fields
        key = scalar(key_field, getattr(rule, "keys", None) or each, rng)
        if entry_field.message_type:
            for n in range(count):
                entry = value[key[:room] + str(n or "")]
            return spoil(entry, rng, most_entries)
        entry = scalar(entry_field, each, rng)
        entry = entry[:room] if hasattr(entry, "__len__") else entry
        value.update({key[:room] + str(n or ""): entry for n in range(count)})
    elif not is_repeated(message, field):
        if field.message_type:
            return spoil(value, rng, most_entries)
        setattr(message, field.name, scalar(field, each, rng))
    elif not field.message_type:
        entry = scalar(field, each, rng)
        if field.name == "array":
            value.extend((entry + n) % 2**32 for n in range(count))
        else:
            value.extend([entry[:room] if hasattr(entry, "__len__") else entry] * count)
    elif value and rng.random() < 0.15:
        value.extend([value[0]] * min(count, 2**22 // (value[0].ByteSize() + 1)))
    else:
        return spoil(rng.choice(value) if value else value.add(), rng, most_entries)
    return None


def scalar(field, rule, rng):
    near = [edge + step for edge in rule.bounds for step in (-1, 0, 0, 1)]
    if field.cpp_type == Field.CPPTYPE_STRING:
        length = rng.choice(near or (128, 129, 20_000, 250_000))
        text = rng.choice((rng.choice(TEXTS), rng.choice("x1\U0001f600\x01") * length))
        return text.encode() + b"\xff" if field.type == Field.TYPE_BYTES else text
    if field.cpp_type in RANGES:
        least, most = RANGES[field.cpp_type]
        return max(least, min(most, rng.choice((least, most, most, -1, 0, 1, 1000, *near))))
    if field.enum_type:
        return rng.choice((*field.enum_type.values_by_number, -1, 99, 2**31 - 1))
    if field.cpp_type == Field.CPPTYPE_BOOL:
        return rng.random() < 0.5
    return rng.choice((*FLOATS, *near))
