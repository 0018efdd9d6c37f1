"""How results print in a notebook."""

from pathlib import Path

import pandas as pd

from wsi_ipf.experiment.results import Results

TABLE = pd.DataFrame({"case": range(1200)})


def test_results_print_their_tables_failures_and_finding():
    summary = "Results('out', cases: 1,200 rows, 1 failure)"
    metrics = {"finding": ["The model ranks cases well.", "More detail."]}
    assert repr(Results(Path("out"), {"cases": TABLE}, None, ["a.svs: is damaged"])) == summary
    printed = repr(Results(Path("out"), {"cases": TABLE}, metrics, ["a.svs: is damaged"]))
    assert printed.splitlines() == [summary, "The model ranks cases well."]


def test_large_results_still_print_briefly():
    tables = {f"table{index}": TABLE for index in range(50)}
    results = Results(Path("folder/" * 100), tables, {"finding": ["word " * 500]}, ["failed"] * 5000)
    assert len(repr(results)) < 400
