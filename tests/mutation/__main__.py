"""Removes the guards in some source files one at a time, in a scratch copy, and lists those that no test misses."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.mutation.guards import instrument
from tests.mutation.plugin import PLAN

EQUIVALENT = Path(__file__).with_name("equivalent.toml")


def _options():
    parser = argparse.ArgumentParser(prog="scripts/mutate", description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="source files and folders, relative to the repository")
    parser.add_argument("--tests", nargs="+", default=["tests"], help="where the tests are (default: all fast ones)")
    parser.add_argument("--only", default="", metavar="REGEX", help="remove only the guards with such a name")
    parser.add_argument("--tries", type=int, help="the most tests to try for one guard (default: all that reach it)")
    parser.add_argument("--jobs", type=int, default=6, help="tests that run at once; much of their time is waiting")
    options = parser.parse_args()
    for path in options.paths:
        if not path.exists() or not path.resolve().is_relative_to(Path.cwd()):
            parser.error(f"{path} is not a file or folder in the repository")
    return options


def _copy_repository(scratch):
    listed = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], text=True)
    for file in filter(Path.is_file, map(Path, listed.split("\0"))):
        (scratch / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, scratch / file)


def _killed(scratch, guards, options):
    plan = scratch / "plan.json"
    plan.write_text(json.dumps({"guards": guards, "jobs": options.jobs, "tries": options.tries}))
    env = os.environ | {PLAN: str(plan), "PYTHONPATH": str(scratch), "PYTHONDONTWRITEBYTECODE": ""}
    pytest = [sys.executable, "-m", "pytest", "-qq", "--tb=short", "--capture=sys", "-p", "tests.mutation.plugin"]
    if subprocess.call([*pytest, "--ignore=tests/cluster", *options.tests], cwd=scratch, env=env):
        sys.exit("The tests did not run to the end.")
    return json.loads(plan.read_text())["killed"]


def main():
    options = _options()
    found = {file for path in options.paths for file in (path.rglob("*.py") if path.is_dir() else [path])}
    files = sorted(str(file.resolve().relative_to(Path.cwd())) for file in found)
    listed = tomllib.loads(EQUIVALENT.read_text())
    equivalent = {f"{file} {guard}" for file in files for guard in listed.get(file, {})}
    lines = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        _copy_repository(scratch)
        for file in files:
            source, guards = instrument(file, Path(file).read_text())
            (scratch / file).write_text(source)
            lines |= guards
        chosen = [guard for guard in lines if re.search(options.only, guard)]
        killed = _killed(scratch, [guard for guard in chosen if guard not in equivalent], options)
    left = [guard for guard in chosen if killed.get(guard) is False]
    stale = sorted(equivalent - lines.keys())
    for guard in left:
        print(guard.replace(" ", f":{lines[guard]} ", 1))
    for guard in stale:
        print(f"{EQUIVALENT.name} names a guard that does not exist: {guard}")
    print(
        f"{len(chosen)} guards: {sum(killed.values())} killed, {len(chosen) - len(killed)} equivalent, {len(left)} left"
    )
    return bool(left or stale)


sys.exit(main())
