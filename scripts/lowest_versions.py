"""Prints constraints for pip that give each requirement the lowest version in pyproject.toml.

Other packages keep their versions from constraints.txt, so that a new release cannot break CI.
"""

import re
import tomllib
from itertools import chain
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIMITED = {
    *("botocore", "h11", "httpcore", "psycopg-binary", "python-dateutil", "s3transfer"),
    *("starlette", "twisted"),
}
"""The old requirements do not accept the pinned versions of these, and set upper bounds."""


def name_of(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def lowest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lowest = {}
    for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
        if name_of(requirement) != project["name"]:
            if not (bound := re.search(r">=\s*([\d.]+)", requirement)):
                raise SystemExit(f"{requirement} has no lowest version. Add one to pyproject.toml.")
            lowest[name_of(requirement)] = bound[1]
    return lowest


def main():
    lowest = lowest_versions()
    for name, version in lowest.items():
        print(f"{name}=={version}")
    for pin in (ROOT / "constraints.txt").read_text().split():
        if name_of(pin) not in {*lowest, *LIMITED}:
            print(pin)


if __name__ == "__main__":
    main()
