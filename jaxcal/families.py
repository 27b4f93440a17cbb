"""Laws for a fit's `family`, where the noise is not normal.

Your own family is any object with `logpdf(y, fitted)`, elementwise and in JAX. Studies, bootstraps
and bands for new observations also need `sample(key, fitted)`. Censoring needs `logcdf(y, fitted)`
and `logsf(y, fitted)`.
"""

from jaxcal.fitting.families.binomial import Binomial
from jaxcal.fitting.families.negative_binomial import NegativeBinomial
from jaxcal.fitting.families.poisson import Poisson

__all__ = ["Binomial", "NegativeBinomial", "Poisson"]
