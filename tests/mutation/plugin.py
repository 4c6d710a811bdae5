"""Takes over pytest's loop. The tests are collected once, and each run of one is a fork of that process."""

import contextlib
import functools
import json
import multiprocessing
import os
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

from tests.mutation import switch

PLAN = "MUTATE_PLAN"  # a JSON file with `guards`, `jobs` and `tries`
_FORK = multiprocessing.get_context("fork")
_TEARDOWN_SECONDS = 15
_items = []


def _say(text):
    os.write(1, f"{text}\n".encode())  # in one piece, since several processes write


def _child(item, env, seconds):
    os.setsid()
    os.environ.update(env)
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("out of time"))
    signal.setitimer(signal.ITIMER_REAL, seconds, 3)
    failures = [report for report in runtestprotocol(item, log=False) if report.failed]
    if failures and switch.RECORD in env:
        _say(failures[0].longreprtext)
    os._exit(bool(failures))


def _passes(test, env, seconds):
    child = _FORK.Process(target=_child, args=(_items[test], env, seconds))
    child.start()
    child.join(seconds + _TEARDOWN_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.join()
    return child.exitcode == 0


def _survey(test):
    """Returns how long a test takes, and the guards that act in it. A test that fails as it is proves nothing."""
    began = time.monotonic()
    with tempfile.NamedTemporaryFile("r") as record:
        if _passes(test, {switch.RECORD: record.name}, 120):
            return time.monotonic() - began, set(record.read().splitlines())
    _say(f"left out, because it fails with every guard in place: {_items[test].nodeid}")
    return 0, set()


def _verdict(guard, tests, tries):
    """Says whether a test fails without the guard. It must fail again when given more time, so that load kills none."""
    for test, seconds in tests[:tries]:
        if not any(_passes(test, {switch.REMOVED: guard}, patience * (2 + seconds)) for patience in (2, 5)):
            _say(f"killed    {guard}\n            by {_items[test].nodeid}")
            return True
    _say(f"SURVIVED  {guard}\n            {len(tests[:tries])} of the {len(tests)} tests that reach it")
    return False


def _likeliest_first(guard, surveys, reach):
    """Orders the tests in which a guard acts. One that also reaches rarer guards is probably about those."""
    ranked = sorted(
        (seconds * (1 + sum(reach[other] < reach[guard] for other in acted)), test, seconds)
        for test, (seconds, acted) in enumerate(surveys)
        if guard in acted
    )
    return [(test, seconds) for _, test, seconds in ranked]


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    if session.testsfailed:
        raise session.Interrupted("the tests cannot be collected")
    file = Path(os.environ[PLAN])
    plan = json.loads(file.read_text())
    _items.extend(session.items)
    session.config._tmp_path_factory.getbasetemp()  # or each fork would make one
    with ProcessPoolExecutor(plan["jobs"], _FORK) as pool:
        surveys = list(pool.map(_survey, range(len(_items))))
        reach = Counter(guard for _, acted in surveys for guard in acted)
        tests = {guard: _likeliest_first(guard, surveys, reach) for guard in plan["guards"]}
        guards = sorted(tests, key=reach.__getitem__)  # so that most verdicts come early
        killed = pool.map(functools.partial(_verdict, tries=plan["tries"]), guards, map(tests.get, guards))
        file.write_text(json.dumps({"killed": dict(zip(guards, killed, strict=True))}))
    return True
