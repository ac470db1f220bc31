"""A short query, or a decode step, as one kernel. docs/architecture.md describes it.

phases.py    a Program as the kernel's list of phases
kernel/      the kernel, in CUDA C++
source.py    its constants and its arrays, for one model
compiler.py  NVRTC
kernel.py    launching it
resident.py  the mode in which it stays, and waits for orders
"""
