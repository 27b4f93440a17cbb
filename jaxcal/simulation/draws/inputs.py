"""The law of a simulator's inputs, in the three forms that users give it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping

import jax
import numpy as np

from jaxcal.core.arrays import as_count, as_tree, check_choice, first_position, is_rectangular
from jaxcal.core.labels import check_row_labels
from jaxcal.core.model import is_key
from jaxcal.core.units import check_unitless
from jaxcal.numerics.namespace import PyTree
from jaxcal.simulation.draws.host import (
    Distribution,
    check_law,
    draw_law,
    is_law,
    law_name,
    refuse_foreign_law,
)
from jaxcal.simulation.draws.laws import Constant, Keys, KeyWords, Law, Laws, keys, tabulate
from jaxcal.simulation.draws.sources import INDEPENDENT, SOBOL, SOURCES, Source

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
        each: list[Law | Constant | KeyWords | None] = [None] * len(leaves)
        for index, leaf in enumerate(leaves):
            if _is_constant(leaf):
                each[index] = Constant(leaf)
            elif isinstance(leaf, Keys):
                each[index] = KeyWords()
            elif is_law(leaf) and (self.allowed is None or index in self.allowed):
                each[index] = tabulate(leaf)
        is_random = any(isinstance(law, Law | KeyWords) for law in each)
        return Laws(tuple(each), structure) if is_random else None

    @property
    def tabulated(self) -> tuple[int, ...]:
        """The leaves that are drawn from uniforms."""
        if self.allowed is not None:
            return self.allowed
        each = self.laws.each if self.laws else ()
        return tuple(index for index, law in enumerate(each) if isinstance(law, Law))

    def count(self, m: int | None, n: int, least_default: int = 0) -> int:
        """The number of draws."""
        if m is None:
            return self.ready or max(self.source.default_m(self._dimensions), 20 * n, least_default)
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

    @property
    def _dimensions(self) -> float:
        """The uniforms behind one draw. Infinite where it has any other randomness."""
        each = self.laws.each if self.laws else (None,)
        return sum(law.dimensions if isinstance(law, Law | Constant) else math.inf for law in each)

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
            if isinstance(leaf, Keys):
                return random.integers(2**32, size=(size, 2), dtype=np.uint32)
            return np.asarray(draw_law(leaf, max(size, 2), random), float)[:size]

        return [one(index, leaves[index]) for index in indices]


def read_inputs(inputs: PyTree, draws: str | None = None) -> Inputs:
    """The arguments `inputs` and `draws` of `calibrate`."""
    if isinstance(inputs, Inputs):
        return inputs
    return with_source(_read_inputs(inputs), draws)


def with_source(inputs: Inputs, draws: str | None) -> Inputs:
    """By default, Sobol points wherever the inputs allow them."""
    obstacle = _needs_independence(inputs)
    if draws is None:
        draws = INDEPENDENT.name if obstacle else SOBOL.name
    check_choice(draws, "draws", tuple(SOURCES))
    if obstacle and draws != INDEPENDENT.name:
        raise ValueError(
            f"draws={draws!r} passes its points through the inputs' quantile functions, but "
            f"{obstacle}. Give scipy.stats distributions, such as stats.uniform() to transform in "
            "the simulator; or leave draws out."
        )
    chosen = dataclasses.replace(inputs, source=SOURCES[draws])
    vars(chosen)["laws"] = inputs.laws  # tabulated already
    return chosen


def _needs_independence(inputs: Inputs) -> str | None:
    """What rules out any source but independent draws."""
    if inputs.sampler is not None:
        return "inputs is a sampler, which makes its own draws"
    if inputs.ready:
        return "inputs holds ready arrays of draws"
    return None if inputs.tabulated else "none of the inputs has one"


def _read_inputs(inputs: PyTree) -> Inputs:
    if inputs is None:
        raise ValueError(
            "inputs is missing. Give the law of the simulator's inputs: scipy.stats distributions, "
            "arrays of draws, jc.keys(), or a function sampler(key, size)."
        )
    refuse_foreign_law(inputs, "inputs")
    if callable(inputs) and not is_law(inputs) and inputs is not keys:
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
    if not lengths and all(map(_is_constant, leaves)):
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
    if isinstance(value, Keys):
        return value
    if value is keys:
        raise TypeError(f"{name} is the function jc.keys. Call it: jc.keys().")
    if is_key(value):
        raise TypeError(
            f"{name} holds JAX random keys. Pass jc.keys() in their place, which gives each draw a "
            "key of its own, and choose them with seed=."
        )
    refuse_foreign_law(value, name)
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
    parts = [_read(part, f"{name}[{i}]") for i, part in enumerate(parts)]
    return jax.tree.unflatten(structure, parts)


def _is_constant(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and not leaf.ndim


def _is_ready(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.ndim > 0
