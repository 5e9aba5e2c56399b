import shutil

import pytest

from lit_collate.io import download


@pytest.fixture(autouse=True)
def _voc_is_downloaded(shapes, monkeypatch):
    """Examples find Pascal VOC in ``data``. Downloads have their own tests, and their own host."""
    shutil.copytree(shapes, "data/VOCdevkit/VOC2007")
    monkeypatch.setattr(download, "HOST", "no-such-folder")
