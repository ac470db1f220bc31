"""An op in a few words, with all that is fused into it."""

from crosslane.program import Activation, Conv, Linear, Norm, Op, Scale, Softmax, WindowPool


def describe(op: Op) -> str:
    name = type(op).__name__
    if isinstance(op, Conv | WindowPool):
        name += " {}x{}".format(*op.window.size)
    if isinstance(op, Conv) and op.groups > 1:
        name += f" in {op.groups} groups"
    if isinstance(op, WindowPool):
        name += f" {op.mode.name.lower()}"
    if isinstance(op, Softmax) and op.log:
        name += " + log"
    if isinstance(op, Norm) and not op.centred:
        name += " L2"
    if not isinstance(op, Conv | Linear | Scale | Norm):
        return name
    residual, epilogue = ["residual"] if op.residual else [], []
    if not isinstance(op, Norm) and op.activation is not Activation.NONE:
        epilogue.append(op.activation.name.lower())
    if isinstance(op, Linear | Scale) and op.gate:
        epilogue.append("gate")
    parts = epilogue + residual if isinstance(op, Linear) else residual + epilogue
    return " + ".join([name, *parts])
