"""Puts a plugin's ops into an ONNX model. `dlop._substitute` does the search, and this is its adapter.

Imports point one way: `running`, `examples` and `behaviour`; `terms`; `survey`; `rotary` and `dataflow`;
`writing`; `evaluation`, `rewrite` and `verification`; `substitution`.
"""
