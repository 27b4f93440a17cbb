"""Calibrate models and stochastic simulators against data, and know how sure the result is."""

from jaxcal.status import JaxcalWarning

__version__ = "0.1.0"
__all__ = ["JaxcalWarning"]
