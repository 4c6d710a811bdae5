"""Writes the generated part of each reference page, or checks that it is current."""

import argparse
import sys
from pathlib import Path

from reference import config, events, flags, metrics
from reference.markdown import OutOfStep

PAGES = {"flags.md": flags, "config.md": config, "metrics.md": metrics, "events.md": events}
MARKER = "<!-- scripts/generate-reference writes the rest of this page. -->\n"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("scripts/generate-reference", description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if a page is out of date")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "docs/reference")
    given = parser.parse_args(arguments)
    complaints = []
    for name, module in PAGES.items():
        page = given.folder / name
        present = page.read_text()
        try:
            wanted = f"{present.partition(MARKER)[0]}{MARKER}\n{module.render()}"
        except OutOfStep as error:
            complaints.append(str(error))
            continue
        if not given.check:
            page.write_text(wanted)
        elif present != wanted:
            complaints.append(f"{page} is out of date; run scripts/generate-reference")
    for complaint in complaints:
        print(complaint, file=sys.stderr)
    return 1 if complaints else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
