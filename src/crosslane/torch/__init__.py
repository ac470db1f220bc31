"""The engine's kernels as PyTorch custom ops, on CPU and CUDA tensors. It needs PyTorch."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'crosslane.torch needs PyTorch ({error}); install it with: pip install ".[torch]", or '
        '".[cuda]" for a GPU',
        name=error.name,
    ) from error

from crosslane.torch.functions import (
    attention,
    conv2d,
    layer_norm,
    linear,
    mish,
    rms_norm,
    scale_add,
    sum,
)

__all__ = ["attention", "conv2d", "layer_norm", "linear", "mish", "rms_norm", "scale_add", "sum"]
