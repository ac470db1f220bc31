"""From an ONNX graph to a Program. Every module here but `imported` needs the onnx extra."""
