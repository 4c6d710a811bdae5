"""A made-up vendor, as a newcomer would write one from CONTRIBUTING.md."""
