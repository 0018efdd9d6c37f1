"""Checks of what a result folder holds for a paper."""

import json
from collections import Counter

from defusedxml import ElementTree
from sample_data import read_rows

from wsi_ipf.experiment.caveats import RESULT_CAVEATS

KEY_COLUMNS = ("name", "minus", "level", "group", "measure")  # together they identify a row of results.csv


def intervals_in(node):
    """Yield every (value, low, high) in a part of metrics.json, but for the points of the calibration plot."""
    if isinstance(node, list):
        for child in node:
            yield from intervals_in(child)
    elif isinstance(node, dict):
        if {"value", "low", "high"} <= node.keys():
            yield node["value"], node["low"], node["high"]
        if "called_positive" in node:
            yield node["called_positive"] / node["cases"], *node["interval"]
        for name, bounds in node.get("intervals", {}).items():
            yield node[name], *bounds
        for child in node.values():
            yield from intervals_in(child)


def read_svg_text(svg):
    """Return all the text in an SVG file."""
    return " ".join(node.text or "" for node in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text"))


def assert_ready_for_a_paper(folder, *plots):
    """Check that results.csv matches metrics.json, and that it and the plots carry every caveat. Return its rows."""
    metrics = json.loads((folder / "metrics.json").read_text())
    rows = read_rows(folder / "results.csv")
    intervals = [tuple(float(row[name]) for name in ("value", "low", "high")) for row in rows if row["low"]]
    assert intervals
    assert Counter(intervals) == Counter(intervals_in(metrics))
    keys = {tuple(row.get(column) for column in KEY_COLUMNS) for row in rows}
    assert len(keys) == len(rows)

    svgs = list(folder.glob("figures/*.svg"))
    assert sorted(path.stem for path in svgs) == sorted(plots)
    titles = [RESULT_CAVEATS[key].title for key in metrics.get("marks", ()) if key != "leaking"]
    for title in titles:
        assert all(title in row["caveat"] for row in rows)
        assert all(title in read_svg_text(path) for path in svgs)
    return rows
