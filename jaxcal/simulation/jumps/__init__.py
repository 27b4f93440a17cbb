"""Simulators whose outputs jump as the parameters move: thresholds, counts and discrete choices.

One draw's derivative misses the probability that crosses a jump. The summaries, as sums over many
draws, are nearly smooth all the same, so these simulators get differences of the summaries.
"""
