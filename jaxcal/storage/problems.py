"""The records of problems and their solutions. What is read back has no code in it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from jaxcal import contrasts, families
from jaxcal.core.model import Model, Traits
from jaxcal.core.new_inputs import InputLabels
from jaxcal.core.solution import Components, Solution
from jaxcal.fitting.censoring import Censoring
from jaxcal.fitting.families.autoregressive import Autoregressive
from jaxcal.fitting.families.base import Family
from jaxcal.fitting.families.custom import Custom
from jaxcal.fitting.families.law import Law
from jaxcal.fitting.input_noise import InputNoise, Placement
from jaxcal.fitting.linear import linear_model
from jaxcal.fitting.prior import Prior
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.read_family import family_kind
from jaxcal.fitting.terms import Curve, FitDetails, Weighting
from jaxcal.fitting.weights import Covariance, Weights
from jaxcal.inference.errors.read import KINDS
from jaxcal.runtime.devices import on_host
from jaxcal.runtime.fingerprint import ABSENT, KeyedCode, absent, fingerprint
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
from jaxcal.storage.fields import Codec, fields
from jaxcal.storage.values import PARAMETERS, TREE


def _of_kind(kinds: Mapping[Any, Any], record: Record) -> Any:
    """An object of the class that the record's `kind` names, with the other parts as arguments."""
    return kinds[record["kind"]](**{name: part for name, part in record.items() if name != "kind"})


def _solution(details: Codec) -> Codec:
    return fields(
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
        details=details,
        components=fields(Components, "roots", "dof", "slopes"),
    )


FIT_SOLUTION = _solution(
    fields(
        FitDetails,
        *("rss", "count", "dof", "sigma", "group_dof", "log_det"),
        *("loglik", "deviance", "dispersion", "rho", "joint_rank", "hat_factor"),
        weighting=fields(Weighting, "weights", "levels", "settled", "odds"),
        curve=fields(Curve, fitted="fitted", derivatives="columns"),
    )
)
_CONTRAST_DETAILS = functools.partial(ContrastDetails, extremes=None, probe=None)
CONTRAST_SOLUTION = _solution(
    fields(_CONTRAST_DETAILS, "anchor", "data_basis", "inverse_hessian", "failed")
)
_ERRORS = Codec(
    lambda errors: {"kind": errors.name, **dataclasses.asdict(errors)},
    functools.partial(_of_kind, KINDS),
)
_STRATA = Codec(lambda strata: list(map(int, strata)), lambda pair: Strata(*map(np.int32, pair)))
SAMPLING = fields(
    Sampling,
    "weights",
    left_censored="left",
    right_censored="right",
    errors=_ERRORS,
    strata=_STRATA,
)


@dataclasses.dataclass(frozen=True, repr=False)
class AbsentContrast(Builtin):
    """Stands for a contrast that is code, in a result that was loaded without it."""

    label: str

    def __repr__(self) -> str:
        return self.label

    def match(self, sample: Sample) -> NoReturn:
        raise absent(f"the code of {self.label}", "contrast")


def write_contrast(contrast: Any) -> Record:
    return as_builtin(contrast).record()


def read_contrast(record: Record) -> Builtin:
    if record["kind"] == "code":
        return AbsentContrast(record["label"])
    exported = (getattr(contrasts, name) for name in contrasts.__all__)
    return _of_kind({vars(own).get("kind"): own for own in exported}, record)


_CONTRAST_DATA = fields(dict, "y", "group", "start", "bounds", "resolution", sampling=SAMPLING)


def write_contrast_problem(problem: ContrastProblem) -> Record:
    contrast = problem.contrast.code
    is_asinh = isinstance(contrast, Density) and not contrast.by_quantiles
    return {**_CONTRAST_DATA.write(problem), "warp": "asinh" if is_asinh else "quantiles"}


def read_contrast_problem(
    record: Record, simulation: Simulation, contrast: Builtin
) -> ContrastProblem:
    # Profiles, bootstraps and predictions need the estimator that made the result.
    if record["warp"] == "asinh" and isinstance(contrast, Density):
        contrast = contrast.under_asinh()
    code = ABSENT if isinstance(contrast, AbsentContrast) else KeyedCode(contrast, contrast)
    largest = int(np.bincount(record["group"]).max())
    return ContrastProblem(simulation, code, largest_group=largest, **_CONTRAST_DATA.read(record))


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
        "conditions": TREE.write(simulation.conditions),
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
        conditions=TREE.read(record["conditions"]),
    )


def _write_model(model: Model) -> Record:
    return {
        "parameters": PARAMETERS.write(model.parameters),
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
        parameters=PARAMETERS.read(record["parameters"]),
        dtype=record["dtype"],
        traits=Traits(record["shape"], record["complex"], None, record["reads"]),
        each_draw=record["each_draw"],
        labels=InputLabels(**record["labels"]),
    )


def _write_family(family: Family) -> Record:
    weights = family.weights
    return {
        "known": weights.known,
        "matrix": isinstance(weights, Covariance),
        "function": weights.function is not None,
        "loss": family.loss,
        "values": weights.given,
        "group_count": family.group_count,
        "groups": family.groups,
        "law": family.law and _write_law(family.law),
        "censoring": family.censoring and family.censoring._asdict(),
        "correlation": "ar1" if isinstance(family, Autoregressive) else None,
    }


def _read_family(record: Record, has_prior: bool) -> Family:
    censoring = record["censoring"] and Censoring(**record["censoring"])
    weights = (Covariance if record["matrix"] else Weights)(
        record["values"], record["known"], ABSENT if record["function"] else None
    )
    groups, loss = (record["groups"], record["group_count"]), record["loss"]
    law = record["law"] and _read_law(record["law"])
    kind = family_kind(loss, censoring, record["correlation"])
    return kind(weights, *groups, loss, has_prior, law, censoring)


def _write_law(law: Law) -> Record:
    return {"kind": "code", "label": law.name} if law.code else {"kind": law.name, **law.arrays()}


def _read_law(record: Record) -> Law:
    exported = {name: getattr(families, name) for name in families.__all__}
    return _of_kind({"code": Custom, **exported}, record)


def _input_noise(
    sigma_x: tuple[Any, ...], of_x: tuple[Any, ...], of_y: tuple[int, bool]
) -> InputNoise:
    places = tuple(place and Placement(*place) for place in of_x)
    return InputNoise(sigma_x, places, Placement(*of_y))


def _least_squares(family: Record, prior: Prior | None, **parts: Any) -> LeastSquares:
    """The family is read last, since it depends on whether there is a prior."""
    noise = _read_family(family, has_prior=prior is not None)
    return LeastSquares(family=noise, prior=prior, detailed=True, **parts)


LEAST_SQUARES = fields(
    _least_squares,
    model=Codec(_write_model, _read_model),
    x=TREE,
    y="y",
    start="start",
    bounds="bounds",
    omit=Codec(bool, bool),
    noise=("family", Codec(_write_family, dict)),
    prior=fields(Prior, "mean", "weight"),
    errors=_ERRORS,
    input_noise=fields(_input_noise, "sigma_x", "of_x", "of_y"),
)
