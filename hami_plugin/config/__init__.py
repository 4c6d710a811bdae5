"""Flags, config files, and where each effective value came from."""
