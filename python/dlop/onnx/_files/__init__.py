"""Reads, checks and writes models of any size."""
