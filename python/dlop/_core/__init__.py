"""Ops as Python functions, and the arrays that they take. It imports no framework."""
