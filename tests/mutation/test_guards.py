"""The mutation tool finds each kind of guard, and switches off only the one that is named."""

import contextlib

import pytest

from tests.mutation import switch
from tests.mutation.guards import instrument

SOURCE = '''
"""A docstring."""
def clean(steps, lock, busy=False, foreign=False, ours=True, verbose=False):
    if busy or foreign:
        return
    if verbose:
        steps.append("log")
    with lock:
        if ours:
            steps.remove("leftover")
'''


def clean(**situation):
    steps, module = ["leftover"], {}

    @contextlib.contextmanager
    def lock():
        steps.append("locked")
        yield

    exec(instrument("a.py", SOURCE)[0], module)
    module["clean"](steps, lock(), **situation)
    return steps


def test_exits_locks_and_conditions_of_destructive_steps_are_guards():
    lines = instrument("a.py", SOURCE)[1]
    assert lines == {"a.py clean: busy": 4, "a.py clean: foreign": 4, "a.py clean: lock": 8, "a.py clean: ours": 9}


@pytest.mark.parametrize(
    ("guard", "situation", "with_it", "without_it"),
    [
        ("busy", {"busy": True}, ["leftover"], ["locked"]),
        ("busy", {"foreign": True}, ["leftover"], ["leftover"]),
        ("ours", {"ours": False}, ["leftover", "locked"], ["locked"]),
        ("lock", {}, ["locked"], []),
    ],
)
def test_a_guard_is_removed_by_name(monkeypatch, guard, situation, with_it, without_it):
    assert clean(**situation) == with_it
    monkeypatch.setenv(switch.REMOVED, f"a.py clean: {guard}")
    assert clean(**situation) == without_it


def test_only_the_guards_that_act_are_recorded(monkeypatch, tmp_path):
    monkeypatch.setenv(switch.RECORD, str(tmp_path / "record"))
    clean(foreign=True)
    assert (tmp_path / "record").read_text() == "a.py clean: foreign\n"
