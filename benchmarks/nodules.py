"""How many real nodules the candidates hold: python benchmarks/nodules.py CROPS.csv SCAN... [--rounds N]

Nodules under 20 mm, of the patients that the ranker has not seen, are set into each scan before its lungs are found.
A nodule is found by a candidate within its radius. A false candidate lies on nothing that was set in, or that
LIDC-IDRI's readers marked. Shams are the same outlines round clear lung: a search that finds them has learned the seam.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd
from planting import SEAMS, Crop, make_shams, plant_nodules, read_crops, read_host
from scipy.spatial.distance import cdist

from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.nodules.candidates import CandidateSearch, find_candidates

FALSE_CANDIDATES = (30, 1000)
MAX_DIAMETER_MM = 20
SOLID_PER_LITRE = 20
SHAMS_PER_LITRE = 5


def false_candidates_before_hit(
    candidates: np.ndarray, positions: np.ndarray, crops: list[Crop], annotated: np.ndarray
) -> np.ndarray:
    """Return, for each crop, the number of false candidates that rank above its first hit, or infinity without one."""
    hits = cdist(candidates, positions) <= [crop.diameter_mm / 2 for crop in crops]
    on_annotated = cdist(candidates, annotated[:, :3]) <= annotated[:, 3] / 2
    is_false = ~hits.any(1) & ~on_annotated.any(1)
    return np.where(hits, is_false.cumsum()[:, None], np.inf).min(0)


def search_scan(
    path: Path, pools: dict[str, list[Crop]], rounds: int, rng: np.random.Generator
) -> Iterator[dict[str, Any]]:
    """Plant crops in a scan in each round, and yield a row for each crop and search. `pools` is by kind."""
    host, host_lungs, annotated = read_host(path)
    litres = np.count_nonzero(host_lungs) * host.voxel_ml / 1000
    for round_index in range(rounds):
        seam = SEAMS[round_index % len(SEAMS)]
        crops = list(pools["ground glass"])
        for pool, per_litre in ((pools["solid"], SOLID_PER_LITRE), (pools["sham"], SHAMS_PER_LITRE)):
            crops += [pool[index] for index in rng.permutation(len(pool))[: round(per_litre * litres)]]
        scan, positions = plant_nodules(host, host_lungs, crops, [seam] * len(crops), rng)
        lungs = find_lungs(scan)
        for search in get_args(CandidateSearch):
            started = time.process_time()
            candidates = find_candidates(scan, lungs, max(FALSE_CANDIDATES) + len(crops), search)
            run = {"scan": path.name, "search": search, "seam": seam, "cpu_s": time.process_time() - started}
            ranks = false_candidates_before_hit(candidates[["x", "y", "z"]].to_numpy(), positions, crops, annotated)
            for crop, rank, position in zip(crops, ranks, positions, strict=True):
                if np.isfinite(position).all():
                    yield run | {"kind": crop.kind} | {f"within {limit}": rank <= limit for limit in FALSE_CANDIDATES}


def main() -> None:
    """Search every scan, and print the sensitivities and the CPU times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", type=Path)
    parser.add_argument("scans", type=Path, nargs="+")
    parser.add_argument(
        "--rounds", type=int, default=3, help="each sets every ground-glass nodule, and some solid ones"
    )
    options = parser.parse_args()

    crops = [crop for crop in read_crops(options.crops, tuning=False) if crop.diameter_mm < MAX_DIAMETER_MM]
    solid = [crop for crop in crops if crop.kind == "solid"]
    ground_glass = [crop for crop in crops if crop.kind == "ground glass"]
    print(f"{len(solid)} solid and {len(ground_glass)} ground glass, of {len({crop.case for crop in crops})} patients")

    pools = {"solid": solid, "ground glass": ground_glass, "sham": make_shams(solid)}
    rng = np.random.default_rng(0)
    table = pd.DataFrame([row for path in options.scans for row in search_scan(path, pools, options.rounds, rng)])
    columns = [f"within {limit}" for limit in FALSE_CANDIDATES]
    for groups in (["scan", "search", "kind"], ["search", "kind", "seam"], ["search", "kind"]):
        grouped = table.groupby(groups)
        print(grouped[columns].mean().assign(placed=grouped.size()).round(3), end="\n\n")
    print(table.groupby(["scan", "search"])["cpu_s"].mean().round(1))


if __name__ == "__main__":
    main()
