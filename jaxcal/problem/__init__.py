"""Users' input, checked once and turned into a problem that compiled code can solve."""
