"""Evaluates a graph at a few small sizes, to learn each tensor's shape and what it depends on."""
