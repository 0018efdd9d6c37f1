"""doctor --benchmark. Its figures are not judged here."""

from wsi_ipf.pathology.study import benchmark


def test_doctor_prints_a_table_with_a_ratio_for_each_kind_of_work(run, monkeypatch):
    small = {"resolution": 32, "max_channels": 8, "batch": 2}
    for name, value in {"SECONDS": 0, "BACKBONES": ("test_resnet",), "INPUT_PX": 32, "ON_A_CPU": small}.items():
        monkeypatch.setattr(benchmark, name, value)
    status, output = run("doctor", "--benchmark")
    assert status == 0, output
    rows = [line.split(" | ") for line in output.splitlines() if line.startswith("| ")][1:]
    assert [row[0].split()[1] for row in rows] == ["train", "train", "fine-tune", "score"]
    assert all(float(figure.replace(",", "")) > 0 for row in rows for figure in row[1:4])
    assert "ms a patch on the critical path" in output
