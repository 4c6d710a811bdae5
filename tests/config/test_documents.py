"""The limits on what YAML aliases may expand to."""

import pytest

from hami_plugin.config import documents
from hami_plugin.errors import ConfigError


def aliased(copies):
    """A few kilobytes that stand for `copies` thousand values. It is small enough to load if the limit is lost."""
    return f"list: &list [{', '.join('x' * 999)}]\ncopies: [{', '.join(['*list'] * copies)}]"


def test_aliases_within_the_limit_are_expanded():
    document = documents.parse(aliased(198), "config.yaml")
    assert document["copies"] == [["x"] * 999] * 198


def test_an_alias_counts_as_all_the_values_that_it_stands_for():
    with pytest.raises(ConfigError, match=r"config\.yaml holds more than 200000 values once aliases are expanded"):
        documents.parse(aliased(199), "config.yaml")


def test_aliases_within_an_alias_count_too():
    doubling = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(17))
    with pytest.raises(ConfigError, match="once aliases are expanded"):
        documents.parse(doubling, "config.yaml")
