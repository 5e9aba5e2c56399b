"""The notebooks run in a real kernel, at a small size."""

import nbformat
import pytest

from docs.tools.run_notebooks import TUTORIALS, run

each_tutorial = pytest.mark.parametrize("path", TUTORIALS, ids=["fastai", "lightning"])


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def assert_shows_every_step(outputs):
    text = "".join(output.get("text", "") for output in outputs)
    assert "0 errors, 0 warnings" in text
    assert "BatchValidator: no problems" in text and "DataWarning" not in text
    assert "triangle" in text.partition("precision")[2]
    kinds = [set(output.get("data", ())) for output in outputs]
    assert sum(bool(kind & {"image/png", "image/jpeg"}) for kind in kinds) == 3


@each_tutorial
def test_it_runs(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")  # so that the kernel draws into the notebook
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    assert_shows_every_step(outputs_of(run(path, tmp_path, "IMAGES, SIZE, EPOCHS = 24, 64, 1")))
    assert (tmp_path / "detector.onnx").exists()


@each_tutorial
def test_it_is_saved_with_its_output(path):
    assert_shows_every_step(outputs_of(nbformat.read(path, as_version=4)))
