"""The cuda back end: Triton kernels and cuBLAS, replayed as CUDA graphs."""
