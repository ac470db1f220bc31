"""A short query, or a decode step, as one kernel. docs/architecture.md draws it.

phases.py    a Program as the kernel's list of phases
kernel/      the kernel, in CUDA C++
kernel.py    compiling it for a model, and launching it
resident.py  the mode in which it stays, and waits for orders
"""
