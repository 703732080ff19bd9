"""ONNX both ways: our models as graphs, other tools' graphs, and int8."""
