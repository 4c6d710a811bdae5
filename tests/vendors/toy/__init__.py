"""A made-up vendor, as a newcomer would write one from docs/adding-a-vendor.md."""
