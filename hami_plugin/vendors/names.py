"""Readers for config values that end up in annotation keys, resource names and environments."""

import re

from hami_plugin.config.flags import text


def word(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,38}[A-Za-z0-9])?", text(value)):
        raise ValueError("up to 40 letters, digits, dots, dashes or underscores")
    return text(value)


def resource_name(value: object) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}/[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", text(value)):
        raise ValueError("a resource name such as example.com/device")
    return text(value)
