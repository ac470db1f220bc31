"""Transformer inference on the CPU's matrix units and the GPU's Tensor Cores."""
