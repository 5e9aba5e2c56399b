"""Run the tutorials at their full size, and save them with their output."""

import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode

TUTORIALS = sorted((Path(__file__).parents[1] / "tutorials").glob("*.ipynb"))


def run(path: Path, folder: Path, settings: str = "") -> NotebookNode:
    """Run a notebook in ``folder``, with ``settings`` added to its cell of parameters."""
    notebook = nbformat.read(path, as_version=4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    cell.source = f"{cell.source}\n{settings}".strip()
    resources = {"metadata": {"path": folder}}
    return NotebookClient(
        notebook, resources=resources, record_timing=False, coalesce_streams=True
    ).execute()


def tidy(notebook: NotebookNode, folder: Path) -> None:
    """Take out logs, this machine's paths, and the further copies of each image and table."""
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        for output in cell.outputs:
            if "text" in output:
                output.text = output.text.replace(f"{folder}/", "")
            elif "image/jpeg" in output.data:
                output.data = {"image/jpeg": output.data["image/jpeg"]}
            elif "text/html" in output.data:
                output.data = {"text/html": output.data["text/html"]}


def main() -> None:
    for path in TUTORIALS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch).resolve()
            notebook = run(path, folder)
        tidy(notebook, folder)
        nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
