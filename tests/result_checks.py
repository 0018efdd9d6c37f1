"""Checks of what a result folder holds for a paper."""

import json
from collections import Counter

from defusedxml import ElementTree
from sample_data import read_rows

from wsi_ipf.experiment.caveats import RESULT_CAVEATS

KEY = ("name", "minus", "level", "group", "measure")


def intervals_in(found):
    """Wherever metrics.json has them, but for the points of the calibration plot."""
    if isinstance(found, dict):
        if {"value", "low", "high"} <= found.keys():
            yield found["value"], found["low"], found["high"]
        if "called_positive" in found:
            yield found["called_positive"] / found["cases"], *found["interval"]
        yield from ((found[name], *ends) for name, ends in found.get("intervals", {}).items())
    for part in found.values() if isinstance(found, dict) else found if isinstance(found, list) else ():
        yield from intervals_in(part)


def read_svg_text(svg):
    return " ".join(node.text or "" for node in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text"))


def assert_ready_for_a_paper(folder, *plots):
    """Returns the rows of results.csv."""
    metrics, rows = json.loads((folder / "metrics.json").read_text()), read_rows(folder / "results.csv")
    listed = [tuple(float(row[name]) for name in ("value", "low", "high")) for row in rows if row["low"]]
    assert Counter(listed) == Counter(intervals_in(metrics)) != {}
    assert len({tuple(map(row.get, KEY)) for row in rows}) == len(rows)
    assert sorted(path.stem for path in folder.glob("figures/*.svg")) == sorted(plots)
    for title in (RESULT_CAVEATS[mark].title for mark in metrics.get("marks", ()) if mark != "leaking"):
        assert all(title in row["caveat"] for row in rows)
        assert all(title in read_svg_text(path) for path in folder.glob("figures/*.svg"))
    return rows
