"""Figures, drawn from plain values. The modules that draw need Matplotlib."""
