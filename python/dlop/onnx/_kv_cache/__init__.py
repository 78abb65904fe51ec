"""Gives a decoder a KV cache.

Imports point one way: `refusal`; `files`; `shapes`; `analysis`; `rewriting`; `injector`; `verification`.
"""
