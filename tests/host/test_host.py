import asyncio
import json

import pytest

from hami_plugin.errors import CommandError, NotFound, StateError
from hami_plugin.host.state import StateDirectory
from hami_plugin.host.system import Host, Tool, resolve
from hami_plugin.simulation.stage import wait_for
from tests.support.processes import gone


def program(folder, script):
    (folder / "vendor-cli").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "vendor-cli").chmod(0o755)
    return Tool("vendor-cli", homes=(str(folder),))


def test_a_stuck_command_is_killed_with_its_children(tmp_path):
    tool = program(tmp_path, f"cd {tmp_path}; (sleep 600 & echo $! >>pids); setsid sleep 600 & echo $! $$ >>pids; wait")
    with pytest.raises(CommandError, match="no answer within 1 s"):
        asyncio.run(Host(timeout=1).run(tool, "info"))
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    assert len(pids) == 3
    wait_for(lambda: all(map(gone, pids)), "the processes to end")


def test_calls_do_not_pile_up_behind_one_that_cannot_be_killed(tmp_path, monkeypatch):
    tool, host = program(tmp_path, f"echo >>{tmp_path}/calls; exec sleep 1"), Host(timeout=0.3)
    monkeypatch.setattr("hami_plugin.host.processes.kill_with_children", lambda pid: None)

    async def call_twice():
        outcomes = [(await asyncio.gather(host.run(tool), return_exceptions=True))[0] for _ in range(2)]
        await host._killed[tool.name][0].wait()
        return outcomes

    assert "cannot be killed" in str(asyncio.run(call_twice())[1])
    assert (tmp_path / "calls").read_text() == "\n"


def test_endless_output_is_cut_off_and_arguments_are_never_expanded(tmp_path):
    with pytest.raises(CommandError, match="more than 8 MiB"):
        asyncio.run(Host().run(program(tmp_path, "exec yes")))
    assert asyncio.run(Host().output(program(tmp_path, 'printf %s "$1"'), "$(id); *")) == "$(id); *"


@pytest.mark.parametrize("typed", ["Y\n", ""])
def test_a_command_reads_what_it_is_given_and_never_waits_for_more(tmp_path, typed):
    assert asyncio.run(Host().output(program(tmp_path, "exec cat"), stdin=typed)) == typed


def test_tools_are_found_under_the_host_root_and_in_a_driver_container(tmp_path):
    tool = Tool("vendor-cli", homes=("/opt/vendor",), roots=("/", "/run/driver"))
    with pytest.raises(NotFound, match=f"PATH, /opt/vendor under {tmp_path} and {tmp_path}/run/driver"):
        Host(tmp_path).locate(tool)
    for folder in ("usr/bin", "real"):
        (tmp_path / "run/driver" / folder).mkdir(parents=True)
    program(tmp_path / "run/driver/real", "true")
    (tmp_path / "run/driver/usr/bin/vendor-cli").symlink_to("/real/vendor-cli")
    assert Host(tmp_path).locate(tool) == (tmp_path / "run/driver", "/usr/bin/vendor-cli")


def test_paths_never_leave_the_root(tmp_path):
    (tmp_path / "up").symlink_to("../../..")
    (tmp_path / "loop").symlink_to("/loop")
    assert resolve(tmp_path, "/up/etc") == resolve(tmp_path, "/../etc") == tmp_path / "etc"
    assert resolve(tmp_path, "/loop") == tmp_path / "loop"


def test_state_is_versioned_and_belongs_to_one_machine(tmp_path):
    StateDirectory(tmp_path, "one").file("facts").save({"id": "a"})
    assert json.loads((tmp_path / "facts.json").read_text())["format"] == 1
    assert StateDirectory(tmp_path, "one").file("facts").load() == {"id": "a"}
    assert StateDirectory(tmp_path, "another").file("facts").load() == {}


@pytest.mark.parametrize("damage", [lambda text: text[:20], lambda text: text.replace('"a"', '"b"'), lambda text: "[]"])
def test_damaged_state_is_not_believed_and_is_rewritten(tmp_path, damage):
    running, path = StateDirectory(tmp_path).file("facts"), tmp_path / "facts.json"
    running.save({"id": "a"})
    path.write_text(damage(path.read_text()) + " ")
    assert (StateDirectory(tmp_path).file("facts").load(), running.load()) == ({}, {"id": "a"})
    running.save({"id": "a"})
    assert StateDirectory(tmp_path).file("facts").load() == {"id": "a"}


def test_state_from_a_newer_release_is_left_as_it_is(tmp_path):
    (tmp_path / "facts.json").write_text('{"format": 2}')
    file = StateDirectory(tmp_path).file("facts")
    assert file.load() == {}
    file.save({"id": "a"})
    assert (tmp_path / "facts.json").read_text() == '{"format": 2}'


def test_state_that_cannot_be_written_is_kept_and_written_later(tmp_path):
    (tmp_path / "state").write_text("in the way")
    file = StateDirectory(tmp_path / "state").file("facts")
    file.save({"id": "a"})
    with pytest.raises(StateError, match="--state-dir"):
        file.save({"id": "b"}, must=True)
    (tmp_path / "state").unlink()
    file.save(file.load())
    assert StateDirectory(tmp_path / "state").file("facts").load() == {"id": "a"}
