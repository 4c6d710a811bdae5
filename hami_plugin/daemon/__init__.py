"""The daemon: wiring, lifecycle, and what it tells the cluster."""
