"""Runs a cached model beside its original in ONNX Runtime."""
