"""Simulation studies: estimate again and again, from data whose truth is known."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from jax import Array

from jaxcal.api.calibration_study import prepare_calibration
from jaxcal.api.fit_study import prepare_fit
from jaxcal.api.preparing import Prepared
from jaxcal.api.running import open_checkpoint, run_studies
from jaxcal.numerics.namespace import PyTree
from jaxcal.results.study import Study
from jaxcal.storage.drafts import FilePath


def study_fit(
    model: Callable[..., Any],
    x: PyTree,
    truth: PyTree,
    *,
    replications: int,
    noise: Any = None,
    generate: Callable[[Array], Any] | None = None,
    start: PyTree = None,
    level: float = 0.95,
    checkpoint: FilePath | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Fit many simulated data sets, and see how often the intervals hold the truth.

    Replication `i` depends on `seed` and `i` alone.

    Args:
        model: As in `fit`.
        x: As in `fit`.
        truth: The parameters behind the data. With `generate`, it is only what the estimates are
            judged against, and may be None.
        replications: The number of data sets.
        noise: The standard deviation of the Gaussian noise that is added to the model at `truth`:
            one number, or one for each observation. By default, `sigma`, or the draws of the
            `family`.
        generate: In place of `noise`, a JAX function of a random key that returns `y`, `(x, y)`,
            or a dict of `y` and any of `x`, `weights`, `left_censored`, `right_censored` and
            `clusters`.
        start: Where each fit starts; by default, at `truth`.
        level: The level of the intervals.
        checkpoint: A file that keeps the progress, from which the same call resumes. With more
            `replications`, only the new ones are computed.
        progress: Whether to show a bar; by default, after two seconds.
        **options: Any option of `fit`.

    Examples:
        >>> import jaxcal as jc
        >>> study = jc.study_fit(lambda x, k: k * x, [1, 2, 3], 2.0, noise=0.1, replications=2000)
        >>> bool(0.93 < study.coverage < 0.97)
        True
    """
    return _run(prepare_fit, **locals())


def study_calibration(
    simulator: Callable[..., Any],
    truth: PyTree,
    *,
    n: int,
    replications: int,
    predict: Mapping[str, tuple[Any, Any]] | None = None,
    generate: Callable[[Array], Any] | None = None,
    start: PyTree = None,
    level: float = 0.95,
    checkpoint: FilePath | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Calibrate against many simulated samples, each with simulator draws of its own.

    Args:
        simulator: As in `calibrate`.
        truth: As in `study_fit`.
        n: The number of observations in each sample.
        replications: The number of samples.
        predict: `{name: (quantity, true_value)}`, to record each replication's prediction too.
        generate: In place of the simulator at `truth`, a JAX function of a random key that returns
            `y`, `(x, y)` or a dict of `y` and any of `x`, `weights`, `left_censored`,
            `right_censored` and `clusters`. Its `x` serves `Regression`, and replaces `conditions`.
        start: As in `study_fit`.
        level: As in `study_fit`.
        checkpoint: As in `study_fit`.
        progress: As in `study_fit`.
        **options: Any option of `calibrate`. `inputs` cannot hold ready arrays. Without
            `generate`, each sample is rounded to any `resolution`.
    """
    return _run(prepare_calibration, **locals())


def _run(
    prepare: Callable[..., Prepared],
    checkpoint: FilePath | None,
    progress: bool | None,
    **arguments: Any,
) -> Study:
    """As a grid's only cell, which has no labels."""
    study = prepare(**arguments)
    file, alone = open_checkpoint(checkpoint), contextlib.nullcontext(study)
    return run_studies([()], lambda _: alone, study.batch.count, file, progress)[()]
