"""How a simulation's draws are cut into blocks, and where they are made."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from jaxcal.core.model import Model
from jaxcal.runtime import devices
from jaxcal.simulation.contrasts.moments import feature_shape
from jaxcal.simulation.contrasts.protocol import Builtin
from jaxcal.simulation.draws.blocks import RUN, Draws, Plan, make_draws
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.draws.randomness import pin_sampler
from jaxcal.simulation.simulation import Simulation

# In a study, the most draws and the block of each program that serves many values of m.
_SHARED_PLANS = ((2**15, 1024), (2**17, 8192))
_MOST_PADDED = 1.4  # times m: the most draws that such a program may run


def plan_draws(
    model: Model,
    inputs: Inputs,
    m: int,
    n: int,
    contrast: Builtin,
    groups: int = 1,
    shards: int = 1,
    cached: bool = True,
) -> Plan:
    """Without `cached`, the plan is for the user's own trace, where a sampler needs no key."""
    p = len(model.parameters.free)
    width = contrast.width(math.prod(model.traits.shape))
    if contrast.user_features:
        width = max(width, math.prod(feature_shape(contrast.user_features, model.traits.shape)))
    size = contrast.block_size(n)
    size = min(size, max(256, 256 * size // (p * width)))
    site = devices.site_for(m * groups // shards * model.work)
    if site.layout.block:
        room = min(site.layout.fill, site.memory() // 32) // max(model.work, (p + 1) * width)
        size = max(RUN, min(site.layout.block, room, max(2**20, m // site.width)))
    if shards > 1:
        size = max(size, 1024 * shards)
    # A GPU reads several numbers at once only where they divide the block.
    unit = max(shards, RUN) if inputs.sampler or site.layout.block else shards
    block = unit * math.ceil(m / (math.ceil(m / size) * unit))  # even, of whole runs and shards
    probe = min(m, 512 if model.is_black_box else max(256, min(2**14, 2**20 // groups)))
    sampler = pin_sampler(inputs.sampler, model.dtype if cached else None)
    return Plan(m, block, probe, sampler, None, model.traits.input_size, shards, inputs.source)


def with_draws(simulation: Simulation, inputs: Inputs, divide: bool = True) -> Simulation:
    """`simulation` with its draws made. With `divide`, several devices may share their blocks."""
    site, plan = devices.site_for(simulation.work), simulation.draws.plan
    if divide and plan.m > plan.block and not simulation.model.is_black_box:
        plan = plan._replace(mesh=site.mesh)
    draws = make_draws(inputs, plan, *simulation.draws.stream.tolist())
    return dataclasses.replace(simulation, draws=draws.on_devices(site, simulation.model.dtype))


def for_any_m(simulation: Simulation, probe: int, summary_size: int) -> Draws:
    """A study's draws, with their number as data where that lets studies share a program.

    Only the first `probe` of the plan's probe are used, and that many do not vary with m here.
    """
    draws, plan = simulation.draws, simulation.draws.plan
    if draws.from_host or simulation.model.is_black_box or plan.shards > 1:
        return draws
    for most, block in _SHARED_PLANS:
        # Each block pays for a whole summary, and a shorter one was cut down to save memory.
        suits = summary_size <= block and plan.block >= min(plan.m, block // 2)
        if suits and plan.m <= most and math.ceil(plan.m / block) * block <= _MOST_PADDED * plan.m:
            shared = plan._replace(m=most, block=block, probe=min(plan.probe, probe))
            return dataclasses.replace(draws, plan=shared, count=np.int32(plan.m))
    return draws


def repin_sampler(simulation: Simulation, inputs: Inputs) -> Simulation:
    """`simulation`, with its sampler identified as it is now."""
    plan = simulation.draws.plan
    plan = plan._replace(sampler=pin_sampler(inputs.sampler, simulation.model.dtype))
    return dataclasses.replace(simulation, draws=dataclasses.replace(simulation.draws, plan=plan))
