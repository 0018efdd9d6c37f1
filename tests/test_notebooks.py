import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebooks")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_on_the_documented_functions_and_shows_a_picture(path, folder, downloadable):
    for backbone in ("resnet18", "vit_small_patch14_dinov2.lvd142m"):
        downloadable(backbone)
    notebook = nbformat.read(path, 4)
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    assert all(name in (ROOT / "docs/python.md").read_text() for name in re.findall(r"wsi_ipf\.(\w+)", code))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    assert any("image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ()))
