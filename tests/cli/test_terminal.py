"""What every command's output has in common."""

import pytest

from hami_plugin import cli
from hami_plugin.cli import output

PATH = "/var/lib/kubelet/device-plugins/a-rather-long-name-for-a-kubelet-internal-checkpoint-file"


@pytest.fixture
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "dumb")


def test_a_paragraph_wraps_between_words_and_keeps_a_path_whole(narrow_terminal):
    lines = output.paragraph(f"the file {PATH} cannot be read, so " + "many more words follow " * 4, "  ").splitlines()
    assert f"  {PATH}" in lines
    assert all(len(line) <= 60 for line in lines if PATH not in line)


def test_a_table_keeps_a_path_whole(narrow_terminal):
    assert PATH in output.table(("KEY", "VALUE"), [("checkpoint", f"the file {PATH}")]).split()


def test_a_table_of_short_words_fits_the_terminal(narrow_terminal):
    words = "these words are wrapped inside their column " * 4
    lines = output.table(("KEY", "VALUE", "LAST"), [("a", words, "end")], "  ").splitlines()
    assert max(map(len, lines)) <= 60
    assert sorted(" ".join(lines[1:]).split()) == sorted(["a", "end", *words.split()])


def test_a_missing_value_is_a_dash():
    assert output.table(("A", "B"), [(None, output.shown(None))]).split() == ["A", "B", "-", "-"]


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_names_each_value_and_splits_no_word(command, narrow_terminal, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    text = capsys.readouterr().out
    assert {"VALUE", "None)", "True)", "False)"}.isdisjoint(text.split())
    assert [line for line in text.splitlines() if line.endswith("-") and line[-2:-1].isalpha()] == []
