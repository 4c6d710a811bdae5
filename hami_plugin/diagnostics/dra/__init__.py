"""Explains pods that ask for devices through ResourceClaims, from the objects that the scheduler reads."""
