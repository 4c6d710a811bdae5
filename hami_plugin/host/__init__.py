"""The machine that the daemon runs on: its commands, its files and its kernel log."""
