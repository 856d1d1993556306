"""A model as one ONNX file, which needs nothing else of this project."""
