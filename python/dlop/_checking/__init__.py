"""Runs `dlop-check`, the native program, and the NumPy functions that it compares ops with."""
