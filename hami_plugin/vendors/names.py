"""Readers for config values that end up in annotation keys, resource names and environments."""

from hami_plugin.config.flags import matching

word = matching(
    "[A-Za-z0-9]([A-Za-z0-9_.-]{0,38}[A-Za-z0-9])?", "up to 40 letters, digits, dots, dashes or underscores"
)
resource_name = matching(
    "[a-z0-9][a-z0-9.-]{0,252}/[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", "a resource name such as example.com/device"
)
