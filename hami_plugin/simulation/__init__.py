"""Simulated hardware at the CLI boundary, and the small stand-ins that the demo and the fast tests run on."""
