import os

from crosslane.backends.cuda.discovery import find_gpus

# Triton reads this when it is imported. With a GPU, the real kernels are tested instead.
if all(gpu.problem for gpu in find_gpus()):
    os.environ["TRITON_INTERPRET"] = "1"
