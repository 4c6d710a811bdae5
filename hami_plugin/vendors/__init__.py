"""The vendor seam. A vendor knows its CLI, its health, how a device is divided and what a container needs."""
