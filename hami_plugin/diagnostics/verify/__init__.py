"""Canary pods, and what they really got."""
