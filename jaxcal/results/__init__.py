"""Results: what they hold, how they print and plot, and how they are stored."""
