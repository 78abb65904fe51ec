"""Models in ONNX Runtime, whose failures, which have no common class, say which model failed."""

from collections.abc import Sequence
from pathlib import Path

import onnxruntime

from dlop._core.errors import Error
from dlop.library import Library
from dlop.onnx._files.external import ROOT
from dlop.onnx._operators import Array
from dlop.onnxruntime import register


def tolerance(is_quantized: bool, is_half: bool) -> float:
    """Over the largest output. In a quantised model, one rounding may fall the other way."""
    return 0.1 if is_quantized else 0.03 if is_half else 1e-3


class Session:
    def __init__(self, label: str, model: Path | bytes, plugins: Sequence[Library], as_written: bool) -> None:
        self._label = label
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # For one, fused integer kernels round in their own ways, and two graphs would be fused differently.
        if as_written:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if isinstance(model, bytes):
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(ROOT)
            )
        for plugin in plugins:
            register(plugin, options)
        try:
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise self._failure("load", error) from error

    def run(self, feeds: dict[str, Array]) -> dict[str, Array]:
        names = [output.name for output in self._session.get_outputs()]
        try:
            return dict(zip(names, self._session.run(names, feeds), strict=True))
        except Exception as error:
            raise self._failure("run", error) from error

    @staticmethod
    def _lacks_op(error: Exception) -> bool:
        return "not a registered function/op" in str(error)

    def _failure(self, verb: str, error: Exception) -> Error:
        hint = "--no-verify skips this"
        if self._lacks_op(error):
            hint = f"--with Y.so gives it a plugin's ops; {hint}"
        return Error(
            f"cannot verify the result, so nothing was written ({hint}): "
            f"ONNX Runtime cannot {verb} {self._label}: {str(error).strip()}"
        )
