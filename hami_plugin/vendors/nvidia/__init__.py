"""NVIDIA GPUs, through `nvidia-smi`."""
