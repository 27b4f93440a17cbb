"""The arguments that studies of fits and of calibrations share."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcal.api.generated import Generated, Generator, check_fixed_options
from jaxcal.api.replications import Design, Own, Row, numbered
from jaxcal.core.arrays import as_count
from jaxcal.core.options import CommonOptions
from jaxcal.core.parameters import read_values
from jaxcal.inference.wald import check_level
from jaxcal.results.study import Predicted, Setup
from jaxcal.runtime.batches import Batch
from jaxcal.runtime.columns import Span
from jaxcal.solve.problem import Problem, Target
from jaxcal.solve.starts import extra_starts

MAX_REPLICATIONS = 10**8


class Prepared(NamedTuple):
    """A study whose arguments have been checked."""

    batch: Batch
    setup: Setup
    settings: dict[str, str]  # what a checkpoint must agree on, of what can be written down


class StudyArguments:
    """Those that need no problem to be checked."""

    def __init__(
        self,
        function: Callable[..., Any],
        truth: Any,
        replications: int,
        generate: Any,
        start: Any,
        level: float,
        options: CommonOptions,
    ) -> None:
        if truth is None and (start is None or generate is None):
            raise ValueError("truth may be None only where both generate and start are given.")
        self.function = function
        self.truth = truth
        self.start = truth if start is None else start
        self.replications = as_count(replications, "replications", most=MAX_REPLICATIONS)
        self.level = check_level(level)
        self.options = options
        self.generator = None if generate is None else Generator(generate, options)
        self.stand_in = self.generator.stand_in() if self.generator else Generated(y=None)
        check_fixed_options(options, self.stand_in)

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
        generate = self.generator.code if self.generator else None
        design = Design(generate, truth, np.uint32(options.seed), noise, cube, tuple(targets))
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
