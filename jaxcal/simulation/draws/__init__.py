"""The simulator's inputs: their laws, and the draws that follow from a seed."""
