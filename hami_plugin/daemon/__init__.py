"""The daemon: wiring, lifecycle and HTTP endpoints. It makes no decisions."""
