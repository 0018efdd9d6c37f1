"""How many real nodules the candidates hold: python benchmarks/nodules.py CROPS.csv SCAN... [--rounds N]

Nodules under 20 mm, of the patients that the ranker has not seen, are set into each scan before its lungs are found.
A nodule is found by a candidate within its radius. A false candidate lies on nothing that was set in, or that
LIDC-IDRI's readers marked. Shams are the same outlines round clear lung: a search that finds them has learned the seam.
"""

import argparse
import time
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
from planting import SEAMS, Crop, host, planted, read_crops, sham
from scipy.spatial.distance import cdist

from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.nodules.candidates import CandidateSearch, find_candidates

FALSE_CANDIDATES = (30, 1000)
LARGEST_MM, SOLID_A_LITRE, SHAMS_A_LITRE = 20, 20, 5


def false_before(candidates: np.ndarray, positions: np.ndarray, crops: list[Crop], marks: np.ndarray) -> np.ndarray:
    """For each crop, the false candidates that come before its first hit; infinite without one."""
    hits = cdist(candidates, positions) <= [crop.diameter_mm / 2 for crop in crops]
    false = ~hits.any(1) & ~(cdist(candidates, marks[:, :3]) <= marks[:, 3] / 2).any(1)
    return np.where(hits, false.cumsum()[:, None], np.inf).min(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", type=Path)
    parser.add_argument("scans", type=Path, nargs="+")
    parser.add_argument(
        "--rounds", type=int, default=3, help="each sets every ground-glass nodule, and some solid ones"
    )
    options = parser.parse_args()
    crops = [crop for crop in read_crops(options.crops, tuning=False) if crop.diameter_mm < LARGEST_MM]
    solid, ground_glass = ([crop for crop in crops if crop.kind == kind] for kind in ("solid", "ground glass"))
    shams, random, rows = list(filter(None, map(sham, solid))), np.random.default_rng(0), []
    print(f"{len(solid)} solid and {len(ground_glass)} ground glass, of {len({crop.case for crop in crops})} patients")
    for path in options.scans:
        clean, lungs, marks = host(path)
        litres = np.count_nonzero(lungs) * clean.voxel_ml / 1000
        for number in range(options.rounds):
            chosen, seam = list(ground_glass), SEAMS[number % len(SEAMS)]
            for pool, a_litre in ((solid, SOLID_A_LITRE), (shams, SHAMS_A_LITRE)):
                chosen += [pool[n] for n in random.permutation(len(pool))[: round(a_litre * litres)]]
            scan, positions = planted(clean, lungs, chosen, [seam] * len(chosen), random)
            found_lungs = find_lungs(scan)
            for search in get_args(CandidateSearch):
                started = time.process_time()
                candidates = find_candidates(scan, found_lungs, max(FALSE_CANDIDATES) + len(chosen), search)
                run = {"scan": path.name, "search": search, "seam": seam, "cpu_s": time.process_time() - started}
                ranks = false_before(candidates[["x", "y", "z"]].to_numpy(), positions, chosen, marks)
                rows += [
                    run | {"kind": crop.kind} | {f"within {most}": rank <= most for most in FALSE_CANDIDATES}
                    for crop, rank, position in zip(chosen, ranks, positions, strict=True)
                    if np.isfinite(position).all()
                ]
    table, columns = pd.DataFrame(rows), [f"within {most}" for most in FALSE_CANDIDATES]
    for groups in (["scan", "search", "kind"], ["search", "kind", "seam"], ["search", "kind"]):
        grouped = table.groupby(groups)
        print(grouped[columns].mean().assign(placed=grouped.size()).round(3), end="\n\n")
    print(table.groupby(["scan", "search"])["cpu_s"].mean().round(1))


if __name__ == "__main__":
    main()
