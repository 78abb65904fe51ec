"""Check a plugin's ops from a test."""

from dlop._checking.assertion import check

__all__ = ["check"]
