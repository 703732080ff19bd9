"""The one import of ONNX Runtime, which sends telemetry unless it is told not to beforehand."""

import functools
import os
from types import ModuleType
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx.parser
import onnxruntime

onnxruntime.disable_telemetry_events()  # In case the user's program imported it first.
ERRORS_ONLY = 3


def session(graph: bytes, simplify_into: str = "") -> Any:
    """Return a session on the CPU, in which each call takes one core.

    Small images leave little to share within a layer, so callers run one call for each core.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, ERRORS_ONLY
    if b"QuantizeLinear" in graph and _int8_overflows():
        # Exact, so that a crop's vector does not depend on the machine, but half as fast.
        options.add_session_config_entry("session.x64quantprecision", "1")
    if simplify_into:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = simplify_into
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


@functools.cache
def _int8_overflows() -> bool:
    """Say whether this CPU adds int8 products in 16 bits, as an x86 without VNNI does."""
    product = onnx.parser.parse_model("""<ir_version: 6, opset_import: ["": 11]>
        product (uint8[16,16] a, int8[16,16] b) => (int32[16,16] c) { c = MatMulInteger(a, b) }""")
    largest = {"a": np.full((16, 16), 255, np.uint8), "b": np.full((16, 16), 127, np.int8)}
    (sums,) = session(product.SerializeToString()).run(None, largest)
    return bool((sums != 16 * 255 * 127).any())


def quantization() -> ModuleType:
    from onnxruntime import quantization

    return quantization
