"""Users' own structures as records."""

from __future__ import annotations

import collections
import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxcal.core.parameters import Node, Parameters
from jaxcal.numerics.namespace import PyTree
from jaxcal.storage.archive import Record
from jaxcal.storage.fields import Codec, fields


def write_label(label: object) -> Any:
    """A dict's key or a group's label. One of a class that is not listed here becomes its text."""
    if isinstance(label, np.generic):
        label = label.item()
    if label is None or isinstance(label, int | float | str):
        return label
    if isinstance(label, tuple):
        return [write_label(part) for part in label]
    if isinstance(label, bytes):
        return {"bytes": label.hex()}
    if isinstance(label, datetime.date):
        return {"datetime" if isinstance(label, datetime.datetime) else "date": label.isoformat()}
    return str(label)


_LABELS: dict[str, Callable[[str], Any]] = {
    "bytes": bytes.fromhex,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
}


def read_label(record: Any) -> Any:
    if isinstance(record, tuple):
        return tuple(map(read_label, record))
    if isinstance(record, dict):
        ((kind, text),) = record.items()
        return _LABELS[kind](text)
    return record


def write_tree(tree: PyTree, write_leaf: Callable[[Any], Record] | None = None) -> Record | None:
    """A pytree of arrays, and of whatever else `write_leaf` can write."""
    if tree is None:
        return None
    if isinstance(tree, np.ndarray | np.generic):
        return {"kind": "array", "values": np.asarray(tree)}
    if write_leaf is not None and jax.tree_util.all_leaves([tree]):
        return write_leaf(tree)
    if isinstance(tree, dict):
        kind, keys, parts = "dict", list(tree), list(tree.values())
    else:
        pairs, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda part: part is not tree)
        kind = type(tree).__name__ if type(tree) in (list, tuple) else "object"
        keys = [jax.tree_util.keystr(path, simple=True) for path, _ in pairs]
        parts = [part for _, part in pairs]
    return _branch(kind, keys, [write_tree(part, write_leaf) for part in parts])


def read_tree(record: Record | None, read_leaf: Callable[[Record], Any] | None = None) -> PyTree:
    if record is None:
        return None
    kind = record["kind"]
    if kind == "array":
        return record["values"]
    if read_leaf is not None and "children" not in record:
        return read_leaf(record)
    parts = [read_tree(child, read_leaf) for child in record["children"]]
    if kind == "dict":
        return dict(zip(read_label(record["keys"]), parts, strict=True))
    if kind == "object":
        return _stand_in(record["keys"]).unflatten(parts)
    return {"list": list, "tuple": tuple}[kind](parts)


def _write_structure(node: Node) -> Record:
    if node.kind == "array":
        return {"kind": "array", "shape": node.shape}
    return _branch(node.kind, node.keys, [_write_structure(child) for child in node.children])


def _read_structure(record: Record) -> Node:
    kind = record["kind"]
    if kind == "array":
        return Node(kind, record["shape"])
    children = tuple(map(_read_structure, record["children"]))
    keys = tuple(range(len(children))) if kind in ("list", "tuple") else read_label(record["keys"])
    return Node(kind, (), keys, children, _stand_in(keys) if kind == "object" else None)


def _branch(kind: str, keys: Sequence[Any], children: list[Any]) -> Record:
    if kind in ("list", "tuple"):
        return {"kind": kind, "children": children}
    return {"kind": kind, "keys": [write_label(key) for key in keys], "children": children}


@functools.cache  # one class for equal fields, so that programs compile once
def _stand_in(names: tuple[str, ...]) -> Any:
    """The structure that replaces a user's own pytree class: a named tuple with its fields."""
    usable = [field if str.isidentifier(field) else "_" for field in names]
    kind = collections.namedtuple("Saved", usable, rename=True)  # type: ignore[misc]
    return jax.tree.structure(kind(*[0] * len(names)))


LABEL = Codec(write_label, read_label)
TREE = Codec(write_tree, read_tree)
_STRUCTURE = Codec(_write_structure, _read_structure)
PARAMETERS = fields(
    Parameters, structure=("tree", _STRUCTURE), names="names", call="call", free="free"
)
