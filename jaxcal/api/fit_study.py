"""From the arguments of `study_fit` to a batch of replications."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcal.api.preparing import Prepared, StudyArguments, with_stand_ins
from jaxcal.api.replications import fit_replication
from jaxcal.core.arrays import as_array, as_tree
from jaxcal.core.labels import check_row_labels
from jaxcal.core.model import in_use
from jaxcal.core.options import read_options
from jaxcal.core.parameters import read_start
from jaxcal.fitting.build import build_fit
from jaxcal.fitting.options import FitOptions
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.read_family import aligned
from jaxcal.numerics.namespace import PyTree
from jaxcal.runtime.binding import bind


def prepare_fit(
    model: Callable[..., Any], x: PyTree, noise: Any, options: dict[str, Any], **shared: Any
) -> Prepared:
    """`shared` are the other `StudyArguments`."""
    generate = shared["generate"]
    settings = read_options(FitOptions, options, "study_fit")
    _check_source(settings, noise, generate)
    check_row_labels(x=x, noise=noise)
    with in_use(model):
        study = StudyArguments(model, settings, **shared)
        if generate is None:
            parameters, vector = read_start(study.start, model)
            traits = bind(model, parameters, as_tree(x, "x"), vector, settings.dtype).traits
            y = np.zeros(traits.shape, complex if traits.is_complex else float)
        else:
            made = study.stand_in
            x, y = x if made.x is None else made.x, made.y
            if made.weights is not None and settings.sigma is not None:
                raise ValueError("generate returns weights, so the study takes no sigma=.")
            settings = with_stand_ins(settings, made)
        problem = build_fit(model, x, y, study.start, settings, is_observed=False)[0]
    spread = None if generate else _read_noise(noise, problem)
    omit = problem.omit or settings.nan_policy == "omit"
    problem = dataclasses.replace(problem, omit=omit, detailed=False)
    return study.prepared(fit_replication, problem, noise=spread)


def _read_noise(noise: Any, problem: LeastSquares) -> np.ndarray | None:
    if problem.family.law is not None:
        if noise is not None:
            raise ValueError(
                "noise cannot be combined with family, which draws the study's data itself."
            )
        return None
    if noise is None:
        if not problem.family.weights.known:
            raise ValueError("A study needs noise (a standard deviation), sigma, or generate.")
        return None
    spread = as_array(noise, "noise")
    if not (np.isfinite(spread) & (spread >= 0)).all():
        raise ValueError("noise must hold standard deviations, which are finite and not negative.")
    return spread.reshape(aligned(spread.shape, problem.y.shape, "noise"))


def _check_source(settings: FitOptions, noise: Any, generate: Any) -> None:
    if generate is not None and noise is not None:
        raise ValueError("Give noise, or generate, which makes the data itself; not both.")
    if generate is None and settings.correlation is not None:
        raise ValueError("A study with correlation needs generate, since truth does not give rho.")
    if generate is None and getattr(settings.family, "has_dispersion", False):
        raise ValueError(
            f"A study of {settings.family.name} needs generate, since truth does not give the "
            "dispersion."
        )
