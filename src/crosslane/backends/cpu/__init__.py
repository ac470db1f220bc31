"""The cpu back end: native kernels, chosen by instruction set, on a thread pool."""
