"""Export a detector, with its resize and the way back, to ONNX or to a ``.pt2`` file."""
