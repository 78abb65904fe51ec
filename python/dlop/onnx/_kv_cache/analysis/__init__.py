"""Finds attention and what to cache, and proves that a cache changes no result."""
