"""The arguments that studies of fits and of calibrations share."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxcal.api.replications import Design, Generated, Own, Row, call_generate, data_key, numbered
from jaxcal.core.arrays import as_count
from jaxcal.core.options import CommonOptions, Options
from jaxcal.core.parameters import read_values
from jaxcal.inference.wald import check_level
from jaxcal.numerics.namespace import PyTree
from jaxcal.results.study import Predicted, Setup
from jaxcal.runtime.batches import Batch
from jaxcal.runtime.binding import explain
from jaxcal.runtime.columns import Span
from jaxcal.runtime.fingerprint import KeyedCode, fingerprint
from jaxcal.runtime.programs import run
from jaxcal.runtime.tracing import with_trace
from jaxcal.simulation.draws.randomness import check_generate
from jaxcal.solve.problem import Problem, Target
from jaxcal.solve.starts import extra_starts

MAX_REPLICATIONS = 10**8


class Prepared(NamedTuple):
    """A study whose arguments have been checked."""

    batch: Batch
    setup: Setup
    settings: dict[str, str]  # what a checkpoint must agree on, of what can be written down


@dataclasses.dataclass
class StudyArguments(Generic[Options]):
    """Those that need no problem to be checked."""

    function: Callable[..., Any]
    options: Options
    truth: PyTree
    replications: int
    generate: Callable[[Array], Any] | None
    start: PyTree
    level: float

    def __post_init__(self) -> None:
        if self.truth is None and (self.start is None or self.generate is None):
            raise ValueError("truth may be None only where both generate and start are given.")
        if self.start is None:
            self.start = self.truth
        self.replications = as_count(self.replications, "replications", most=MAX_REPLICATIONS)
        self.level = check_level(self.level)
        self.seed = np.uint32(self.options.seed)

        # The stand-in is finite data of the shapes that `generate` makes, to build the problem from.
        self.code, self.stand_in = None, Generated(y=None)
        if self.generate is not None:
            self.code, self.stand_in = _read_generate(self.generate, self.options.dtype)
        if self.stand_in.x is not None:
            # A model may index by its inputs, which only real ones can check.
            x = jax.tree.map(lambda leaf: np.where(np.isfinite(leaf), leaf, True), self.first.x)
            self.stand_in = self.stand_in._replace(x=x)
        _check_fixed_options(self.options, self.stand_in)

    @functools.cached_property
    def first(self) -> Generated:
        """What `generate` makes for replication 0."""
        return run(_first_generated, self.options.dtype, self.code, self.seed)

    def true_vector(self, problem: Problem) -> np.ndarray | None:
        if self.truth is None:
            return None
        return read_values(self.truth, self.function, problem.model.parameters, "truth")

    def prepared(
        self,
        replication: Callable[..., Row],
        problem: Problem,
        targets: Sequence[Target] = (),
        predictions: tuple[Predicted, ...] = (),
        items: Callable[[Span], Own] = numbered,
        noise: np.ndarray | None = None,
    ) -> Prepared:
        """The batch of `replication(problem, design, own, effort)`, for each `own` in `items`."""
        options, parameters = self.options, problem.model.parameters
        truth = self.true_vector(problem)
        cube = extra_starts(options.starts, len(parameters.free), options.seed)
        design = Design(self.code, truth, self.seed, noise, cube, tuple(targets))
        batch = Batch(
            replication, problem, design, items, self.replications, options.step_limit, cube is None
        )
        setup = Setup(parameters, truth, problem.start, problem.bounds, self.level, predictions)
        return Prepared(batch, setup, self._settings(setup, noise, problem.y.shape))

    def _settings(self, setup: Setup, noise: Any, shape: tuple[int, ...]) -> dict[str, str]:
        settings = {
            "level": setup.level,
            "names": setup.parameters.names,
            "fixed": setup.parameters.free,
            "truth": setup.truth,
            "start": setup.start,
            "bounds": setup.bounds,
            "predict": [(prediction.name, prediction.truth) for prediction in setup.predictions],
            "max_steps": self.options.step_limit,
            "noise": noise,
            "n": shape,
            **{
                name: getattr(self.options, name, None)
                for name in ("seed", "starts", "dtype", "nan_policy", "loss", "m", "resolution")
            },
        }
        # As text, NaN equals itself and infinity is valid JSON.
        plain = jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), settings)
        return {name: json.dumps(value) for name, value in plain.items()}


def _read_generate(generate: Callable[[Array], Any], dtype: str) -> tuple[KeyedCode, Generated]:
    """The function, checked and fingerprinted, and ones in the shapes of its data."""
    if not callable(generate):
        raise TypeError("generate must be a function of a JAX random key.")

    def probe(seed: Array) -> Generated:
        return call_generate(generate, jax.random.key(seed))

    try:
        code = fingerprint(generate, probe, (np.uint32(0),), dtype)
        shapes = with_trace(probe, (np.uint32(0),), dtype, lambda traced: traced.out_info)
        check_generate(lambda seed: probe(seed).y, dtype)
    except TypeError as error:
        explain(error, "function generate")
        raise
    return code, jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)


def _first_generated(generate: KeyedCode, seed: Array) -> Generated:
    return call_generate(generate.code, data_key(seed, 0))


def _check_fixed_options(options: CommonOptions, made: Generated) -> None:
    """Refuse those that cannot be the same in every replication."""
    for name in ("left_censored", "right_censored"):
        if getattr(options, name) is not None:
            raise ValueError(
                f"A study takes no fixed {name}, since which values are censored depends on each "
                f'sample. Have generate return a dict with "y" and "{name}".'
            )
    for name in ("weights", "clusters"):
        if getattr(options, name) is not None and getattr(made, name) is not None:
            raise ValueError(f"generate returns {name}, so the study takes no {name}= of its own.")


def with_stand_ins(options: Options, made: Generated) -> Options:
    """With stand-ins for the options that each replication generates.

    Their values are distinct, since equal weights or labels would be simplified away.
    """
    changes = {"left_censored": made.left_censored, "right_censored": made.right_censored}
    for name in ("weights", "clusters"):
        values = getattr(made, name)
        if values is not None:
            changes[name] = 1 + np.arange(values.size).reshape(values.shape)
    size = made.y.size
    if made.weights is not None and made.weights.shape == (size, size):
        changes["weights"] = np.eye(size)
    return dataclasses.replace(options, **changes)
