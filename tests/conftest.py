import multiprocessing
import os
from pathlib import Path

import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or it asks the network for its version
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side


@pytest.fixture(autouse=True)
def _scratch(tmp_path_factory, monkeypatch):
    """Keep logs, checkpoints and caches out of the checkout and the user's home."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    monkeypatch.setenv("LIT_COLLATE_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))


@pytest.fixture(scope="session", autouse=True)
def _autograd_without_threads():
    """A trace leaves torch with a fake GPU. If the first backward pass came after that, it would
    start a thread for that GPU, and forked ranks could not train."""
    import torch

    torch.ones((), requires_grad=True).backward()


@pytest.fixture(autouse=True)
def _seeded():
    from lit_collate.inputs.seeding import seeded

    with seeded(0):
        yield


@pytest.fixture(autouse=True)
def _no_workers_left():
    """A loader that has raised keeps its workers, and waits 5 s for each when it is collected."""
    yield
    for worker in multiprocessing.active_children():
        worker.terminate()


@pytest.fixture(scope="session")
def real():
    """The folder of real datasets."""
    folder = os.environ.get("LIT_COLLATE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("LIT_COLLATE_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    from lit_collate import generate_shapes

    return generate_shapes(tmp_path_factory.mktemp("shapes"), train=14, val=5, test=3)
