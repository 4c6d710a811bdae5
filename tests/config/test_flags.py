"""What the readers of single values accept, and what they say of the rest."""

import pytest

from hami_plugin.config.flags import boolean, listed, number, one_of, whole
from hami_plugin.vendors.names import resource_name, word


@pytest.mark.parametrize(
    ("read", "given", "expected"),
    [
        (boolean, " Yes ", True),
        (boolean, "OFF", False),
        (number(0, 10), " .5", 0.5),
        (whole(1, 100), "1e2", 100),
        (whole(1, 100), "4.0", 4),
        (whole(1, 100), "\N{FULLWIDTH DIGIT FOUR}", 4),
        (one_of("pack", "spread"), " Pack\n", "pack"),
        (listed(whole()), "1, 2,", (1, 2)),
        (word, " Ascend910B4-1 ", "Ascend910B4-1"),
        (resource_name, "nvidia.com/gpu\n", "nvidia.com/gpu"),
    ],
)
def test_a_value_is_read_as_people_write_it(read, given, expected):
    assert (read(given), type(read(given))) == (expected, type(expected))


@pytest.mark.parametrize(
    ("read", "wrong", "expected"),
    [
        (boolean, ["2", "y"], "true or false"),
        (number(0.5, 20), ["0.4", "21", "nan", "inf", "1_0"], "a number from 0.5 to 20"),
        (whole(1, 20), ["0", "21", "4.5", "0x1", "1_0"], "a whole number from 1 to 20"),
        (one_of("pack", "spread"), ["packed"], "one of pack, spread"),
        (word, ["a\nb", "a,b", "a" * 41], "up to 40 letters, digits, dots, dashes or underscores"),
        (resource_name, ["gpu", "a/b/c", "x\na/b"], "a resource name such as example.com/device"),
    ],
)
def test_any_other_value_gets_one_phrase_that_says_what_is_expected(read, wrong, expected):
    for value in [*wrong, "", "\ud800", None, ["1"], {"a": "1"}]:
        with pytest.raises(ValueError, match=f"^{expected}$"):
            read(value)
