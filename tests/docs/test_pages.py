"""Every page's code runs as written, and its links lead somewhere."""

import re
from functools import partial

import pytest

import lit_collate
from docs.tools import write_codes, write_command
from tests.support.detr import tiny_detr
from tests.support.pages import BLOCK, ROOT, run_page

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
@pytest.mark.filterwarnings("error::lit_collate.DataWarning")
def test_the_code_runs(page, monkeypatch):
    small = partial(lit_collate.generate_shapes, train=16, val=4, test=4)
    monkeypatch.setattr(lit_collate, "generate_shapes", small)
    text = page.read_text("utf-8")
    if "from_pretrained" in text:  # transformers takes a folder of that name before the hub's
        tiny_detr(["N/A", "kite", "frisbee", "book"]).save_pretrained("facebook/detr-resnet-50")
    run_page(text)


@pytest.mark.parametrize(
    "text",
    [
        "```python\nprint(1)\n```\n```text\n2\n```",
        "```python\npass\n```\n```text\nValueError: no\n```",
        "```py\npass\n```",
        "- A list\n  ```python\n  pass\n  ```",
        "```python\n# train.py\npass\n```",
        "```sh\nlit-collate check nowhere\n```",
        "```sh\npip install '.[nothing]'\n```",
    ],
)
def test_a_wrong_page_fails(text):
    with pytest.raises(AssertionError):
        run_page(text)


def headings(page):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_the_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in headings(target), f"{path}#{anchor}"


@pytest.mark.parametrize("tool", [write_codes, write_command])
def test_generated_pages_are_current(tool):
    assert tool.PAGE.read_text("utf-8") == tool.page(), "Run `make reference`."
