"""Reads what nodes advertise and pods hold, whichever plugin wrote it, and finds what is wrong."""
