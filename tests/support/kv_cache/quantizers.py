"""Quantised versions of a model, by ONNX Runtime's tools."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import onnx
from kv_cache.oracle import feed, session
from onnxruntime import quantization


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, model):
        runner, ids = session(model), np.random.default_rng(1).integers(3, 90, (8, 12))
        self.batches = iter([feed(runner, ids, np.ones_like(ids))])

    def get_next(self):
        return next(self.batches, None)


def quantized(model, scheme, operators=("MatMul",), **options):
    """`scheme` is QDQ, QOperator or dynamic. With `operators` None, all that can be quantised is."""
    options["op_types_to_quantize"] = operators and list(operators)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "quantized.onnx")
        if scheme == "dynamic":
            quantization.quantize_dynamic(copy.deepcopy(model), path, **options)
        else:
            format_ = quantization.QuantFormat[scheme]
            quantization.quantize_static(copy.deepcopy(model), path, Calibration(model), format_, **options)
        return onnx.load(path)
