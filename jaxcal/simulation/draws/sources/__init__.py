"""Sources of the uniforms behind the draws. Each is one file, listed here."""

from jaxcal.simulation.draws.sources.independent import INDEPENDENT
from jaxcal.simulation.draws.sources.protocol import Source
from jaxcal.simulation.draws.sources.sobol import SOBOL

SOURCES: dict[str, Source] = {source.name: source for source in (SOBOL, INDEPENDENT)}
