"""The generated reference follows the code."""

import shutil
from pathlib import Path

from hami_plugin.vendors.nvidia import config
from reference import events
from reference.__main__ import main

PAGES = Path(__file__).parents[2] / "docs/reference"


def test_the_reference_is_current(capsys):
    assert (main(["--check"]), capsys.readouterr().err) == (0, "")


def test_a_page_that_differs_fails_the_check_until_it_is_generated_again(tmp_path, capsys):
    shutil.copytree(PAGES, tmp_path, dirs_exist_ok=True)
    page = tmp_path / "flags.md"
    page.write_text(page.read_text().replace("`--repair-limit NUMBER` | `3`", "`--repair-limit NUMBER` | `4`"))
    assert main(["--check", f"--folder={tmp_path}"]) == 1
    assert "flags.md is out of date" in capsys.readouterr().err
    assert main([f"--folder={tmp_path}"]) == 0
    assert page.read_text() == (PAGES / "flags.md").read_text()


def test_a_new_reason_or_key_needs_an_explanation(monkeypatch, capsys):
    monkeypatch.setattr(events, "get_args", lambda _: ["Novel"])
    monkeypatch.setattr(config, "_BLOCK_KEYS", (*config._BLOCK_KEYS, "novelKey"))
    assert main(["--check"]) == 1
    complaints = capsys.readouterr().err
    assert "add Novel" in complaints and "add nvidia.novelkey" in complaints
