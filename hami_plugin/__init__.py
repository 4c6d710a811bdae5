"""A Kubernetes device plugin for shared AMD, Ascend, Neuron and NVIDIA devices."""

import os

__version__ = "0.3.0"

# Read once, when grpc loads. Its fork handlers can hang or abort a process that runs vendor CLIs.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
