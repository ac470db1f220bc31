"""Users' own kernels: `calls` is how they are called, `checking` what they must pass, and `contest`
where they meet the built-in ones. `records` needs no PyTorch.
"""
