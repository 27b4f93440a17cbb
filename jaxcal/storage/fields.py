"""The record of a class, as a table from the names in a file to its attributes."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable
from typing import Any

from jaxcal.storage.archive import Record


@dataclasses.dataclass(frozen=True)
class Codec:
    """How a value becomes its record, and comes back."""

    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


_AS_IT_IS = Codec(lambda value: value, lambda record: record)


def fields(
    build: Callable[..., Any], /, *same: str, **names: str | Codec | tuple[str, Codec]
) -> Codec:
    """The codec of a class, from its parts in the file's order. Any part may be None.

    Each of `same` is both a name in the file and an attribute. Each keyword is a name in the file.
    Its value is the attribute that holds that part today, or the part's codec, or both.
    """
    parts = {name: (name, _AS_IT_IS) for name in same}
    for name, part in names.items():
        if isinstance(part, str):
            part = part, _AS_IT_IS
        parts[name] = (name, part) if isinstance(part, Codec) else part

    def write(value: object) -> Record:
        record = {}
        for name, (attribute, codec) in parts.items():
            part = getattr(value, attribute)
            record[name] = None if part is None else codec.write(part)
        return record

    def read(record: Record) -> Any:
        attributes = {}
        for name, (attribute, codec) in parts.items():
            attributes[attribute] = None if record[name] is None else codec.read(record[name])
        return build(**attributes)

    return Codec(write, read)


def pairs(codec: Codec) -> Codec:
    """That of a read-only mapping, as a list of its keys beside their values' records."""
    return Codec(
        lambda mapping: [[key, codec.write(value)] for key, value in mapping.items()],
        lambda record: types.MappingProxyType({key: codec.read(part) for key, part in record}),
    )
