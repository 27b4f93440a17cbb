"""Probabilities and quantiles that too few plain draws reach."""
