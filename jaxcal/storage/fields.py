"""The record of a class, as a table from the names in a file to its attributes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxcal.storage.archive import Record


class Fields:
    """The record of a class whose parts are stored as they are.

    Each of `same` is both a name in the file and an attribute. Each keyword is a name in the file,
    and its value the attribute that holds that part today, or a pair of the attribute and the
    `Fields` of a part that has parts. Such a part may be None.
    """

    def __init__(
        self, build: Callable[..., Any], /, *same: str, **names: str | tuple[str, Fields]
    ) -> None:
        self.build = build
        self.parts: dict[str, tuple[str, Fields | None]] = {name: (name, None) for name in same}
        for name, part in names.items():
            self.parts[name] = (part, None) if isinstance(part, str) else part

    def write(self, value: object) -> Record:
        record = {}
        for name, (attribute, inner) in self.parts.items():
            part = getattr(value, attribute)
            record[name] = part if inner is None or part is None else inner.write(part)
        return record

    def read(self, record: Record, **rest: Any) -> Any:
        for name, (attribute, inner) in self.parts.items():
            part = record[name]
            rest[attribute] = part if inner is None or part is None else inner.read(part)
        return self.build(**rest)
