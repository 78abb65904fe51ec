"""Compiles plugins, and keeps them in a cache."""
