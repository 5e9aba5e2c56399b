"""The README's and the docs' Python runs as written, page by page."""

import re
from functools import partial
from pathlib import Path

import pytest

import lit_collate
from lit_collate.core.problem_table import PROBLEMS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPET = re.compile(r"```python\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run_and_links_resolve(page, monkeypatch):
    small = partial(lit_collate.generate_shapes, train=16, val=4, test=4)
    monkeypatch.setattr(lit_collate, "generate_shapes", small)
    text = page.read_text("utf-8")
    exec("\n".join(SNIPPET.findall(text)), {"__name__": "snippet"})
    links = re.findall(r"\]\(([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_code_is_documented():
    text = (ROOT / "docs/checking.md").read_text("utf-8")
    assert [code for code in PROBLEMS if f"`{code}`" not in text] == []
