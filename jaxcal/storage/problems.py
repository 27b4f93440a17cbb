"""The records of problems and their solutions. What is read back has no code in it."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

import numpy as np

from jaxcal import contrasts
from jaxcal.core.model import Model, Traits
from jaxcal.core.new_inputs import InputLabels
from jaxcal.core.solution import Components, Solution
from jaxcal.fitting.linear import linear_model
from jaxcal.fitting.prior import Prior
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.terms import Curve, FitDetails, Weighting
from jaxcal.inference.errors import read as errors
from jaxcal.runtime.devices import on_host
from jaxcal.runtime.fingerprint import ABSENT, KeyedCode, fingerprint
from jaxcal.simulation.build import read_contrast as as_builtin
from jaxcal.simulation.contrasts.density import Density
from jaxcal.simulation.contrasts.protocol import Builtin, Sample
from jaxcal.simulation.draws.blocks import Draws, Plan
from jaxcal.simulation.draws.sources import SOURCES
from jaxcal.simulation.objective import ContrastDetails
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.sampling.design import Sampling
from jaxcal.simulation.sampling.strata import Strata
from jaxcal.simulation.simulation import Simulation
from jaxcal.storage.archive import Record
from jaxcal.storage.families import read_family, read_input_noise, write_family, write_input_noise
from jaxcal.storage.fields import Fields
from jaxcal.storage.values import (
    read_parameters,
    read_tree,
    write_parameters,
    write_tree,
)


def _solution(details: Fields) -> Fields:
    return Fields(
        Solution,
        theta="theta",
        status="status",
        steps="steps",
        objective="value",
        basis="cov_factor",
        determined="determined",
        scale="scale",
        slack="null_space_tolerance",
        noise="noise",
        t_dof="dof",
        rise="profile_scale",
        details=("details", details),
        components=("components", Fields(Components, "roots", "dof", "slopes")),
    )


FIT_SOLUTION = _solution(
    Fields(
        FitDetails,
        *("rss", "count", "dof", "sigma", "group_dof", "log_det"),
        *("loglik", "deviance", "dispersion", "rho", "joint_rank", "hat_factor"),
        weighting=(
            "weighting",
            Fields(Weighting, "weights", "levels", "settled", "odds"),
        ),
        curve=("curve", Fields(Curve, fitted="fitted", derivatives="columns")),
    )
)
CONTRAST_SOLUTION = _solution(
    Fields(
        lambda **parts: ContrastDetails(**parts, extremes=None, probe=None),
        anchor="anchor",
        data_basis="data_basis",
        inverse_hessian="inverse_hessian",
        failed="failed",
    )
)


@dataclasses.dataclass(frozen=True, repr=False)
class AbsentContrast(Builtin):
    """Stands for a contrast that is code, in a result that was loaded without it."""

    label: str

    def __repr__(self) -> str:
        return self.label

    def match(self, sample: Sample) -> NoReturn:
        raise ValueError(
            f"This needs the code of {self.label}, which a saved result does not hold. Load it "
            "with jc.load(path, model=..., contrast=...)."
        )


def write_contrast(contrast: Any) -> Record:
    return as_builtin(contrast).record()


def read_contrast(record: Record) -> Builtin:
    if record["kind"] == "code":
        return AbsentContrast(record["label"])
    exported = (getattr(contrasts, name) for name in contrasts.__all__)
    kinds = {vars(own).get("kind"): own for own in exported}
    return kinds[record["kind"]](**{name: record[name] for name in record if name != "kind"})


def write_least_squares(problem: LeastSquares) -> Record:
    return {
        "model": _write_model(problem.model),
        "x": write_tree(problem.x),
        "y": problem.y,
        "start": problem.start,
        "bounds": problem.bounds,
        "omit": bool(problem.omit),
        "noise": write_family(problem.family),
        "prior": problem.prior and problem.prior._asdict(),
        "errors": errors.write_record(problem.errors),
        "input_noise": write_input_noise(problem.input_noise),
    }


def read_least_squares(record: Record, detailed: bool = True) -> LeastSquares:
    return LeastSquares(
        model=_read_model(record["model"]),
        x=read_tree(record["x"]),
        y=record["y"],
        family=read_family(record["noise"], has_prior=record["prior"] is not None),
        prior=record["prior"] and Prior(**record["prior"]),
        errors=errors.read_record(record["errors"]),
        input_noise=read_input_noise(record["input_noise"]),
        start=record["start"],
        bounds=record["bounds"],
        omit=record["omit"],
        detailed=detailed,
    )


def write_contrast_problem(problem: ContrastProblem) -> Record:
    contrast = problem.contrast.code
    is_asinh = isinstance(contrast, Density) and not contrast.by_quantiles
    return {
        "y": problem.y,
        "group": problem.group,
        "start": problem.start,
        "bounds": problem.bounds,
        "resolution": problem.resolution,
        "sampling": write_sampling(problem.sampling),
        "warp": "asinh" if is_asinh else "quantiles",
    }


def write_sampling(sampling: Sampling) -> Record:
    return {
        "weights": sampling.weights,
        "left_censored": sampling.left,
        "right_censored": sampling.right,
        "errors": errors.write_record(sampling.errors),
        "strata": sampling.strata and [int(part) for part in sampling.strata],
    }


def read_sampling(record: Record) -> Sampling:
    return Sampling(
        weights=record["weights"],
        left=record["left_censored"],
        right=record["right_censored"],
        errors=errors.read_record(record["errors"]),
        strata=record["strata"] and Strata(*map(np.int32, record["strata"])),
    )


def read_contrast_problem(
    record: Record, simulation: Simulation, contrast: Builtin
) -> ContrastProblem:
    # Profiles, bootstraps and predictions need the estimator that made the result.
    if record["warp"] == "asinh" and isinstance(contrast, Density):
        contrast = contrast.under_asinh()
    return ContrastProblem(
        simulation=simulation,
        contrast=ABSENT if isinstance(contrast, AbsentContrast) else KeyedCode(contrast, contrast),
        y=record["y"],
        group=record["group"],
        start=record["start"],
        bounds=record["bounds"],
        optimizer=None,
        largest_group=int(np.bincount(record["group"]).max()),
        detailed=True,
        resolution=record["resolution"],
        sampling=read_sampling(record["sampling"]),
    )


def write_simulation(simulation: Simulation) -> Record:
    plan = simulation.draws.plan
    seed, stream = on_host(simulation.draws.stream).tolist()
    return {
        "model": _write_model(simulation.model),
        "m": plan.m,
        "block": plan.block,
        "probe": plan.probe,
        "sampler": plan.sampler is not None,
        "seed": seed,
        "stream": stream,
        "conditions": write_tree(simulation.conditions),
        "teams": plan.shards,
        "draws": plan.source.name,
    }


def read_simulation(record: Record) -> Simulation:
    """With the plan of its draws. They are made only once there is a simulator to take them."""
    plan = Plan(
        m=record["m"],
        block=record["block"],
        probe=record["probe"],
        sampler=ABSENT if record["sampler"] else None,
        shards=record["teams"],
        source=SOURCES[record["draws"]],
    )
    return Simulation(
        model=_read_model(record["model"]),
        draws=Draws(plan, None, None, np.array([record["seed"], record["stream"]], np.uint32)),
        conditions=read_tree(record["conditions"]),
    )


def _write_model(model: Model) -> Record:
    return {
        "parameters": write_parameters(model.parameters),
        "linear": model.function is linear_model,
        "dtype": model.dtype,
        "shape": model.traits.shape,
        "complex": model.traits.is_complex,
        "reads": model.traits.reads,
        "each_draw": model.each_draw,
        "labels": model.labels._asdict(),
    }


def _read_model(record: Record) -> Model:
    code = fingerprint(linear_model, None, None, record["dtype"]) if record["linear"] else ABSENT
    return Model(
        function=code.code,
        key=code.key,
        parameters=read_parameters(record["parameters"]),
        dtype=record["dtype"],
        traits=Traits(record["shape"], record["complex"], None, record["reads"]),
        each_draw=record["each_draw"],
        labels=InputLabels(**record["labels"]),
    )
