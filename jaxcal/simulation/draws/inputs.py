"""The law of a simulator's inputs, in the three forms that users give it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping

import jax
import numpy as np

from jaxcal.core.arrays import as_count, as_tree, first_position, is_rectangular
from jaxcal.core.labels import check_row_labels
from jaxcal.core.units import check_unitless
from jaxcal.numerics.namespace import PyTree
from jaxcal.simulation.draws.host import Distribution, check_law, draw_law, is_law, law_name
from jaxcal.simulation.draws.laws import Constant, Law, Laws, tabulate
from jaxcal.simulation.draws.sources import INDEPENDENT, Source

Sampler = Callable[[jax.Array, int], PyTree]  # `sampler(key, size)`
Rows = np.ndarray | None

MAX_DRAWS = 2 * 10**9
MAX_STORED = 10**9  # numbers, of the draws that the host makes


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A JAX sampler, or else a pytree of distributions and ready arrays."""

    sampler: Sampler | None
    tree: PyTree
    # The leaves that may be drawn on the device, from uniforms; by default, all.
    allowed: tuple[int, ...] | None = None
    source: Source = INDEPENDENT

    @property
    def ready(self) -> int | None:
        """The length of the ready arrays, if there are any."""
        return next((len(leaf) for leaf in jax.tree.leaves(self.tree) if _is_ready(leaf)), None)

    @functools.cached_property
    def laws(self) -> Laws | None:
        """What the device draws. None if that is nothing, or is the sampler's work."""
        leaves, structure = jax.tree.flatten(self.tree)
        each: list[Law | Constant | None] = [None] * len(leaves)
        for index, leaf in enumerate(leaves):
            if _is_constant(leaf):
                each[index] = Constant(leaf)
            elif is_law(leaf) and (self.allowed is None or index in self.allowed):
                each[index] = tabulate(leaf)
        return Laws(tuple(each), structure) if any(isinstance(law, Law) for law in each) else None

    @property
    def tabulated(self) -> tuple[int, ...]:
        """The leaves that are drawn from uniforms."""
        if self.allowed is not None:
            return self.allowed
        each = self.laws.each if self.laws else ()
        return tuple(index for index, law in enumerate(each) if isinstance(law, Law))

    def count(self, m: int | None, n: int) -> int:
        """The number of draws."""
        if m is None:
            return self.ready or max(100_000, 20 * n)
        m = as_count(m, "m", least=2, most=MAX_DRAWS)
        if m > (self.ready or m):
            raise ValueError(
                f"m is {m:,}, but the arrays in inputs hold only {self.ready:,} draws."
            )
        return m

    def draw(self, size: int, entropy: tuple[int, ...], rows: Rows = None) -> PyTree:
        """`size` draws on the host. Ready arrays give the first, or those in `rows`."""
        leaves, structure = jax.tree.flatten(self.tree)
        return jax.tree.unflatten(structure, self._draw(range(len(leaves)), size, entropy, rows))

    def host_part(self, size: int, entropy: tuple[int, ...], rows: Rows = None) -> PyTree:
        """As `draw`. But where there are `laws`, a list of just the leaves that those leave out."""
        if self.laws is None:
            return None if self.sampler else self.draw(size, entropy, rows)
        left = [index for index, law in enumerate(self.laws.each) if law is None]
        return self._draw(left, size, entropy, rows) or None

    def check_size(self, size: int) -> None:
        width = sum(map(np.size, jax.tree.leaves(self.host_part(1, (0,)))))
        if size * width > MAX_STORED:
            raise ValueError(
                f"m = {size:,} draws of {width:,} numbers are too many to hold in memory, as ready "
                "arrays and distributions without a quantile function must be. Pass inputs as a "
                "function sampler(key, size), which is called block by block."
            )

    def _draw(
        self, indices: Iterable[int], size: int, entropy: tuple[int, ...], rows: Rows
    ) -> list[np.ndarray]:
        leaves = jax.tree.leaves(self.tree)

        def one(index: int, leaf: np.ndarray | Distribution) -> np.ndarray:
            if _is_constant(leaf):
                return np.full(size, leaf)
            if _is_ready(leaf):
                return leaf[:size] if rows is None else leaf[rows]
            random = np.random.default_rng([*entropy, index])
            return np.asarray(draw_law(leaf, max(size, 2), random), float)[:size]

        return [one(index, leaves[index]) for index in indices]


def read_inputs(inputs: PyTree) -> Inputs:
    if isinstance(inputs, Inputs):
        return inputs
    if inputs is None:
        raise ValueError(
            "inputs is missing. Give the law of the simulator's inputs: scipy.stats distributions, "
            "arrays of draws, or a function sampler(key, size)."
        )
    if callable(inputs) and not is_law(inputs):
        return Inputs(inputs, None)
    check_row_labels(inputs=inputs)
    tree = _read(inputs, "inputs")
    leaves = jax.tree.leaves(tree)
    lengths = {len(leaf) for leaf in leaves if _is_ready(leaf)}
    if len(lengths) > 1 or min(lengths, default=2) < 2:
        raise ValueError(
            f"The arrays in inputs have lengths {sorted(lengths)}. They need the same number of "
            "draws, two or more, on their first axis."
        )
    if not lengths and not any(map(is_law, leaves)):
        raise ValueError("inputs holds nothing random. Give distributions or arrays of draws.")
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, np.ndarray) and not np.isfinite(leaf).all():
            raise ValueError(
                f"inputs{jax.tree_util.keystr(path)} is not finite at position "
                f"{first_position(~np.isfinite(np.atleast_1d(leaf)))}. Draws are never dropped: "
                "remove it yourself."
            )
    return Inputs(None, tree)


def _read(value: PyTree, name: str) -> PyTree:
    if is_law(value):
        check_law(value, name)
        return value
    if type(value).__module__.startswith("scipy.stats"):
        raise TypeError(
            f"{name} is SciPy's {law_name(value)}, which has no rvs or sample to draw with. Pass an "
            "array of draws in its place."
        )
    if callable(value):
        raise TypeError(f"{name} is a function. A sampler must be the whole of inputs, not a part.")
    if isinstance(value, Mapping):
        return {key: _read(part, f"{name}[{key!r}]") for key, part in value.items()}
    check_unitless(value, name)
    numbers = type(value) in (list, tuple) and is_rectangular(value)
    if numbers or jax.tree_util.all_leaves([value]):
        return as_tree(value, name)
    parts, structure = jax.tree.flatten(value, is_leaf=lambda part: part is not value)
    return jax.tree.unflatten(
        structure, [_read(part, f"{name}[{i}]") for i, part in enumerate(parts)]
    )


def _is_constant(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and not leaf.ndim


def _is_ready(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.ndim > 0
