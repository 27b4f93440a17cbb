"""Contrast estimation, where the inputs were never observed."""
