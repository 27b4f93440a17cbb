"""The arguments that studies of fits and of calibrations share."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxcal.api.replications import Design, Row
from jaxcal.api.running import Prepared
from jaxcal.core.arrays import as_count
from jaxcal.core.parameters import Parameters, read_values
from jaxcal.inference.wald import check_level
from jaxcal.results.study import Predicted, Setup
from jaxcal.runtime.batches import Batch
from jaxcal.runtime.columns import Span
from jaxcal.solve.problem import Problem, Target
from jaxcal.solve.starts import extra_starts

MAX_REPLICATIONS = 10**8


@dataclasses.dataclass(frozen=True)
class Run:
    replications: int
    level: float
    options: Any
    max_steps: int

    @classmethod
    def checked(cls, replications: Any, level: Any, options: Any, max_steps: int) -> Run:
        count = as_count(replications, "replications", most=MAX_REPLICATIONS)
        return cls(count, check_level(level), options, max_steps)

    def prepared(
        self,
        replication: Callable[..., Row],
        problem: Problem,
        design: Design,
        targets: Sequence[Target] = (),
        predictions: tuple[Predicted, ...] = (),
        drawn: Callable[[Span], Any] | None = None,
    ) -> Prepared:
        """The batch of `replication(problem, (design, cube, targets), (index, drawn), max_steps)`.

        `drawn` gives what the host must draw for a span of replications.
        """
        parameters = problem.model.parameters
        cube = extra_starts(self.options.starts, len(parameters.free), self.options.seed)

        def items(span: Span) -> Any:
            return span.numbers(), drawn and drawn(span)

        shared = design, cube, list(targets)
        batch = Batch(
            replication, problem, shared, items, self.replications, self.max_steps, cube is None
        )
        setup = Setup(
            parameters, design.truth, problem.start, problem.bounds, self.level, predictions
        )
        return Prepared(batch, setup, self._settings(setup, design.noise, problem.y.shape))

    def _settings(self, setup: Setup, noise: Any, shape: tuple[int, ...]) -> dict[str, str]:
        settings = {
            "level": setup.level,
            "names": setup.parameters.names,
            "fixed": setup.parameters.free,
            "truth": setup.truth,
            "start": setup.start,
            "bounds": setup.bounds,
            "predict": [(prediction.name, prediction.truth) for prediction in setup.predictions],
            "max_steps": self.max_steps,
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


def start_or_truth(truth: Any, start: Any, generate: Any) -> Any:
    if truth is None and (start is None or generate is None):
        raise ValueError("truth may be None only where both generate and start are given.")
    return truth if start is None else start


def true_vector(
    truth: Any, function: Callable[..., Any], parameters: Parameters
) -> np.ndarray | None:
    if truth is None:
        return None
    return read_values(truth, function, parameters, "truth")
