"""Running problems: compiling once, batching, and spreading work over devices."""
