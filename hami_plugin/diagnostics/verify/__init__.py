"""Sends canary pods to a node, and checks what they really get."""
