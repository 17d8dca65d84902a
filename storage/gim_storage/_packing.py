"""Writes as bytes: the form that they take in a stored change feed and in a backup.

Each write is a header (kind, then the sizes of table name, key and value) and those three.
"""

import struct
from collections.abc import Collection, Iterable
from typing import Final

from gim_storage._types import Change, RawWrite

DELETED, BYTES, TEXT = b"dbt"
HEADER: Final = struct.Struct(">BHHI")


def pack(writes: Iterable[RawWrite]) -> bytes:
    parts: list[bytes] = []
    for table, key, value in writes:
        if isinstance(value, bytes):
            kind, data = BYTES, value
        elif value is None:
            kind, data = DELETED, b""
        else:
            kind, data = TEXT, value.encode()
        raw_table, raw_key = table.encode(), key.encode()
        header = HEADER.pack(kind, len(raw_table), len(raw_key), len(data))
        parts += (header, raw_table, raw_key, data)
    return b"".join(parts)


def unpack(commits: Iterable[tuple[int, bytes]], tables: Collection[str] | None) -> list[Change]:
    """Turn (version, packed writes) pairs into the changes to `tables`, or to all if None."""
    if tables is not None and not tables:
        return []
    changes = []
    for version, packed in commits:
        end = 0
        while end < len(packed):
            kind, table_size, key_size, value_size = HEADER.unpack_from(packed, end)
            table_at = end + HEADER.size
            key_at = table_at + table_size
            value_at = key_at + key_size
            end = value_at + value_size
            table = packed[table_at:key_at].decode()
            if tables is None or table in tables:
                data = packed[value_at:end]
                value = data if kind == BYTES else data.decode() if kind == TEXT else None
                key = packed[key_at:value_at].decode()
                # This skips the named tuple's own constructor, which is slow.
                changes.append(tuple.__new__(Change, (version, table, key, value)))
    return changes
