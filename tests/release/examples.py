"""The documented examples: of the README, the pages, the tutorials and the docstrings.

An example is a list of ``(language, code)`` blocks, which are run from the top down.
"""

import ast
import doctest
import json
import re

from tests.support.pages import BLOCK, ROOT

_HEADING = re.compile(r"^=== (.*)\n", re.MULTILINE)
_OUR_COMMAND = re.compile(r"^(?:lit-collate .*|(?:python|torchrun .*) \w+\.py)\n", re.MULTILINE)
_SMALL_SETTINGS = "IMAGES, SIZE, EPOCHS = 24, 64, 1"


def of_this_checkout():
    """Every example that has something to run, by name."""
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    found = {page.relative_to(ROOT).as_posix(): _of_page(page) for page in pages}
    for notebook in sorted(ROOT.glob("docs/tutorials/*.ipynb")):
        found[notebook.relative_to(ROOT).as_posix()] = _of_notebook(notebook)
    for package in ("lit_collate", "fastai_ext"):
        for file in sorted((ROOT / package).rglob("*.py")):
            found.update(_of_docstrings(file, package))
    return {name: blocks for name, blocks in found.items() if blocks}


def _of_page(page):
    """Without the commands that install, build or need a cluster."""
    blocks = []
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language in ("python", "text"):
            blocks.append((language, code))
        elif language == "sh" and (commands := _OUR_COMMAND.findall(code)):
            blocks.append((language, "".join(commands)))
    return blocks


def _of_notebook(notebook):
    """At a small size. The first cell of code holds the settings."""
    cells = json.loads(notebook.read_text("utf-8"))["cells"]
    settings, *rest = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return [("python", f"{code}\n") for code in (settings, _SMALL_SETTINGS, *rest)]


def _of_docstrings(file, package):
    text = file.read_text("utf-8")
    for node in ast.walk(ast.parse(text)) if ">>>" in text else ():
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            steps = doctest.DocTestParser().get_examples(ast.get_docstring(node) or "")
            if code := "".join(step.source for step in steps):
                yield f"{package}.{node.name}", [("python", code)]


def to_text(examples):
    return "".join(
        f"=== {name}\n" + "".join(f"```{language}\n{code}```\n" for language, code in blocks)
        for name, blocks in examples.items()
    )


def from_text(text):
    _, *parts = _HEADING.split(text)
    return {name: BLOCK.findall(body) for name, body in zip(parts[::2], parts[1::2])}
