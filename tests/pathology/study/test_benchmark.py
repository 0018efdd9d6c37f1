"""The table of `doctor --benchmark`. Its speeds are not judged here."""

import pytest

from wsi_ipf.pathology.study import benchmark


@pytest.mark.slow
def test_doctor_prints_a_table_with_a_ratio_for_each_kind_of_work(run, monkeypatch):
    small = {"resolution": 32, "max_channels": 8, "batch": 2}
    monkeypatch.setattr(benchmark, "MIN_TIMING_SECONDS", 0)
    monkeypatch.setattr(benchmark, "BACKBONES", ("test_resnet",))
    monkeypatch.setattr(benchmark, "INPUT_PX", 32)
    monkeypatch.setattr(benchmark, "CPU_GENERATOR_SETTINGS", small)
    status, output = run("doctor", "--benchmark")
    assert status == 0, output
    rows = [line.split(" | ") for line in output.splitlines() if line.startswith("| ")][1:]
    assert [row[0].split()[1] for row in rows] == ["train", "train", "fine-tune", "score"]
    assert all(float(cell.replace(",", "")) > 0 for row in rows for cell in row[1:4])
    assert "ms a patch on the critical path" in output


def test_the_report_has_a_short_repr_and_prints_as_a_table():
    rows = [benchmark.Throughput("score", per_second=30.0, plain_per_second=10.0)] * 6
    report = benchmark.BenchmarkReport("CPU", rows, host_ms=0.1)
    assert repr(report) == "BenchmarkReport(CPU; 6 timings, which print() shows as a table)"
    assert "| score | 30.0 | 10.0 | 3.0 |" in str(report)
