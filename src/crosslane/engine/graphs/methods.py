"""The calls of a Model that is an ONNX graph."""


class Running:
    pass
