"""Whether kernels run on the CPU, in Triton's interpreter."""

import os

INTERPRETER = "interpreter"  # its name as a device


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
