"""A joint fit as a `Problem`."""

from __future__ import annotations

import dataclasses
from typing import Self

import jax
import numpy as np
from jax import Array

from jaxcal.core.solution import Solution
from jaxcal.fitting.joint.objective import JointObjective
from jaxcal.fitting.joint.sets import DataSets, part_of
from jaxcal.fitting.objective import FitObjective
from jaxcal.fitting.problem import LeastSquares
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.solve.problem import Effort, Workload


class JointProblem(DataSets):
    @classmethod
    def of(
        cls,
        template: LeastSquares,
        own: dict[str, PyTree],
        shared: tuple[bool, ...],
        start: AnyArray,
        focus: int | None = None,
    ) -> Self:
        if focus is not None:
            return cls(template, own, shared, start, template.bounds, np.int32(focus))
        return cls(template, own, shared, start, part_of(template, np.array(shared)).bounds)

    @property
    def work(self) -> int:
        return len(self.y) * self.template.work

    @property
    def workload(self) -> Workload:
        return Workload(len(self.y) * self.template.workload.footprint)

    def objective(self, effort: Effort) -> JointObjective:
        return JointObjective(self, effort)

    def resample(self, solution: Solution, key: Array) -> Self:
        """New data for every set. Each must start at its estimate."""
        changed = ["y", "multiplicity", "prior_mean"]
        if self.template.input_noise is not None:
            changed.append("x")

        def replicate(row: FitObjective, key: Array) -> tuple[dict[str, PyTree], PyTree]:
            own = solution._replace(theta=row.start)
            own = own._replace(details=row.data.details_at(own))
            new = row.data.replicate(row.observed, own, key)
            arrays = {name: part for name, part in new.arrays().items() if name in changed}
            return arrays, None if "clusters" in self.own else new.errors

        keys = jax.random.split(key, len(self.y))
        own, errors = self.objective(Effort(0)).over_sets(replicate, keys, out_axes=(0, None))
        template = dataclasses.replace(self.template, errors=errors or self.template.errors)
        start = self.model.merged(self.start, solution.theta)
        return dataclasses.replace(self, template=template, own=self.own | own, start=start)
