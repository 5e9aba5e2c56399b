"""Print pip constraints that hold every package that users install at its lower bound."""

import re
import tomllib
from pathlib import Path

OUR_OWN_TOOLS = ("dev", "docs")

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))[
    "project"
]
requirements = list(project["dependencies"])
for extra, packages in project["optional-dependencies"].items():
    if extra not in OUR_OWN_TOOLS:
        requirements += packages
for requirement in sorted(set(requirements)):
    print(re.sub(r"(\[.*\])?>=", "==", requirement))
