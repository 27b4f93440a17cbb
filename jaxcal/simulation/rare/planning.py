"""Setting up a search for a quantity, where the inputs and the simulator allow one."""

from __future__ import annotations

import numpy as np

from jaxcal.simulation.contrasts.exceedance import Exceedance
from jaxcal.simulation.contrasts.quantile import Quantile
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.features import Feature
from jaxcal.simulation.jumps.feature import JumpFeature
from jaxcal.simulation.jumps.probing import from_traces
from jaxcal.simulation.outputs import simulate
from jaxcal.simulation.rare.budget import DEFAULT_RUNS, LEAST_RUNS, MOST_RUNS, Budget
from jaxcal.simulation.rare.feature import RareFeature, Search, events_of, is_rare
from jaxcal.simulation.rare.scores import normal_scores
from jaxcal.simulation.rare.sensitivity import difference_cost
from jaxcal.simulation.simulation import Simulation

_TRIAL_DRAWS = 2**14


def plan_search(
    feature: Feature, simulation: Simulation, inputs: Inputs, m: int | None
) -> Search | None:
    """A search of at most `m` runs for each element. None where the plain draws have to do.

    Raises:
        ValueError: If there is none, and the quantity is a quantile beyond those draws.
    """
    quantity, model = feature.quantity.code, simulation.model
    runs = min(m or DEFAULT_RUNS, MOST_RUNS)
    scores = normal_scores(inputs)
    if scores is None:
        advice = (
            "Pass a larger m; or give every input as a scipy.stats distribution with a quantile "
            "function, which allows a search for rare events. Arrays, a sampler and keys do not."
        )
    elif model.is_black_box and m is None:
        advice = (
            "A black_box is run on new draws only on request: pass m= to predict, such as 20_000."
        )
    elif runs < LEAST_RUNS:
        advice = f"A search for it needs m = {LEAST_RUNS:,} or more."
    else:
        is_quantile = isinstance(quantity, Quantile)
        # A jump that the plain draws never cross may decide a rare event, so the trace is trusted.
        jumps = isinstance(feature, JumpFeature)
        if not model.is_black_box:
            jumps = from_traces(simulation, inputs, feature.quantity) is not None
        takes_differences = jumps or (scores.has_steps and not is_quantile)
        p = len(model.parameters.free)
        budget = Budget(runs, difference_cost(p) if takes_differences else p + 2)
        return Search(scores, events_of(quantity, model), budget, is_quantile, takes_differences)
    draws = m or simulation.draws.plan.m
    if isinstance(quantity, Quantile) and draws * quantity.tail < 0.5:
        raise ValueError(f"{quantity!r} lies beyond the {draws:,} draws. {advice}")
    return None


def for_study(
    feature: Feature,
    simulation: Simulation,
    inputs: Inputs,
    vector: np.ndarray,
    truth: np.ndarray | None,
    first_sample: np.ndarray | None,
) -> Feature | RareFeature:
    """The feature with a search, if its event is rare. Only then is the search compiled.

    That is judged by the `truth` of a probability, else by the simulator at `vector`, and by the
    first replication's data if they are generated.
    """
    quantity, m = feature.quantity.code, simulation.draws.plan.m
    if isinstance(quantity, Quantile):
        tail = quantity.tail
    elif not isinstance(quantity, Exceedance) or simulation.model.is_black_box:
        return feature
    elif truth is not None:
        tail = np.minimum(truth, 1 - truth).min()
    elif first_sample is not None:
        tail = _least_tail(quantity, first_sample)
    else:
        plain = Simulation(simulation.model, simulation.draws, None, feature.overrides)
        tail = _least_tail(quantity, simulate(plain, inputs, vector, _TRIAL_DRAWS, seed=0))
    search = plan_search(feature, simulation, inputs, None) if is_rare(tail, m) else None
    return feature if search is None else RareFeature(feature, search)


def _least_tail(quantity: Exceedance, outputs: np.ndarray) -> float:
    outputs = outputs.reshape(len(outputs), -1)
    shares = np.mean(outputs[:, None] >= quantity.table(outputs.shape[1]), axis=0)
    return np.minimum(shares, 1 - shares).min()
