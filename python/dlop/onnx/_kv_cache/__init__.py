"""Gives a decoder a KV cache.

Imports point one way: `refusal`; `shapes`; `analysis`; `rewriting`; `injector`; `verification`.
"""
