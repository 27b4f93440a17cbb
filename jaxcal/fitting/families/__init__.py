"""The laws of a fit's noise, one to a file."""
