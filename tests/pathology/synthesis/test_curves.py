"""Loss curves, without TensorBoard."""

import pytest
from PIL import Image
from sample_data import read_rows

from wsi_ipf.pathology.synthesis import curves


@pytest.mark.slow
def test_a_resumed_run_replaces_what_was_logged_past_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "find_spec", lambda name: None)
    stopped = curves.CurveWriter(tmp_path / "0", 8)
    for images in (8, 16, 24):
        stopped.add(images, {"loss/critic": -1.5})
    resumed = curves.CurveWriter(tmp_path / "0", 16)
    resumed.add(16, {"loss/critic": 0.25})
    resumed.close()
    rows = [list(row.values()) for row in read_rows(tmp_path / "0.csv")]
    assert rows == [["8", "loss/critic", "-1.5"], ["16", "loss/critic", "0.25"]]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.csv", "0.png"]
    assert Image.open(tmp_path / "0.png").size == (560, 320)
