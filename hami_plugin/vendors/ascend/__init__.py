"""Huawei Ascend NPUs, through `npu-smi`."""
