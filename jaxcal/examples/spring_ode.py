"""The same spring, fitted by solving its differential equation.

This needs diffrax, the `ode` extra.
"""

from typing import Any

import diffrax
import jax.numpy as jnp
from jax import Array

import jaxcal as jc
from jaxcal.examples import Plots
from jaxcal.examples.spring import MEASURED, STIFFNESS, TIMES


def motion(t: Any, state: Array, C: Array) -> Array:
    z, velocity = state
    return jnp.array([velocity, -C * velocity - STIFFNESS * z])


def displacement(t: Array, C: Array) -> Array:
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(motion),
        diffrax.Tsit5(),
        t0=0.0,
        t1=t[-1],
        dt0=0.01,
        y0=jnp.array([2.0, -C]),
        args=C,
        saveat=diffrax.SaveAt(ts=t),
        stepsize_controller=diffrax.PIDController(rtol=1e-10, atol=1e-10),
        adjoint=diffrax.ForwardMode(),  # far faster than the default, for a few parameters
        throw=False,  # a failed solve then costs one step, and not the fit
    )
    return solution.ys[:, 0]


def estimate() -> jc.Fit:
    return jc.fit(displacement, TIMES, MEASURED, start=1.0)


def main() -> Plots:
    fit = estimate()
    print(fit)
    return {"spring_ode": fit.plot}
