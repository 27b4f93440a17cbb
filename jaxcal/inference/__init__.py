"""Intervals and predictions, written once against `Problem`."""
