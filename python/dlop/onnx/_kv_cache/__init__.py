"""Gives a decoder a KV cache.

Imports point one way: `refusal`; `files` and `shapes`; `analysis`; `rewriting`; `injector`; `verify`.
"""
