"""Edits the analysed graph."""
