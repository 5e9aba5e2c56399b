"""The Python in the README and the docs of release 0.1.0 runs as written, page by page."""

from functools import partial
from pathlib import Path

import pytest

import lit_collate
from tests.release.stored import FIXTURES

OUTCOMES = {
    "README": lambda made: made["trainer"].global_step == 2 and made["learn"].recorder.values,
    "batches": lambda made: made["batch"].images.shape == (2, 3, 320, 320),
    "checking": lambda made: made["report"].ok and made["problem"].code,
    "fastai": lambda made: len(made["predictions"]) == 5 and Path("detector.pkl").is_file(),
    "formats": lambda made: made["target"]["image_id"] == "train_0000",
    "lightning": lambda made: "test_map" in made["trainer"].callback_metrics,
    "scaling": lambda made: Path("results.json").is_file(),
}
"""A sign, among each page's variables or files, that it did its work."""


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("snippets/*")), ids=lambda file: file.stem)
def test_snippets_run(file, monkeypatch):
    small = partial(lit_collate.generate_shapes, train=16, val=4, test=4)
    monkeypatch.setattr(lit_collate, "generate_shapes", small)
    made = {"__name__": "snippet"}
    exec(compile(file.read_text("utf-8"), str(file), "exec"), made)
    assert OUTCOMES[file.stem](made)
