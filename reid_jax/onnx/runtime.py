"""The one import of ONNX Runtime, which sends telemetry unless it is told not to beforehand."""

import os
from types import ModuleType
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()  # In case the user's program imported it first.
ERRORS_ONLY = 3


def session(graph: bytes, simplify_into: str = "") -> Any:
    """Return a session on the CPU, in which each call takes one core.

    Small images leave little to share within a layer, so callers run one call for each core.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, ERRORS_ONLY
    if simplify_into:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = simplify_into
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def quantization() -> ModuleType:
    from onnxruntime import quantization

    return quantization
