"""`ct patterns` on as few points as a lab brings: python benchmarks/ct_few_points.py FOLDER [--seed N] [--config FILE]

The cohort is drawn: 25 cases with 7 points each, on three slices 50 mm apart. A case is normal, or has centrilobular
or paraseptal emphysema of its own severity, breath and scanner, so that the patterns overlap. It prints each
classifier's mean sensitivity, and the CPU time of the study in the program and in the kernel.
"""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from wsi_ipf import ct
from wsi_ipf.core.tables import write_csv
from wsi_ipf.ct.patterns.networks import NETWORKS_2D
from wsi_ipf.ct.phantoms import SCANNERS, Phantom, draw_pattern_texture
from wsi_ipf.ct.scans.scan import PHANTOM_NOTE

PATTERNS = ("normal", "centrilobular emphysema", "paraseptal emphysema")
CASES, POINTS, LEVELS = 25, 7, [8, 18, 28]


def draw_case(folder: Path, number: int, seed: int) -> tuple[str, str, str]:
    drawn, pattern, case = Phantom(1000 * seed + number), PATTERNS[number % 3], f"case-{number}"
    random, lung = drawn.rng, drawn.lungs > 0
    diseased = draw_pattern_texture(pattern, drawn.hu, drawn.wall, np.array([2, 0.8, 0.8]), random)
    where = lung & (drawn.wall < 14) if pattern == PATTERNS[2] else lung
    drawn.hu += where * random.uniform(0.15, 0.7) * (diseased - drawn.hu) + lung * random.normal(0, 20)
    scan = drawn.to_scan(random.choice(list(SCANNERS)))
    scan = replace(scan, hu=scan.hu[LEVELS], spacing=scan.spacing * (25, 1, 1))
    scan.write(scan.hu, folder / f"{case}.nii.gz", PHANTOM_NOTE)
    allowed = (where & (drawn.wall > 5) & (np.abs(drawn.x) > 50))[LEVELS]
    positions = scan.index_to_lps(random.permutation(np.argwhere(allowed))[:POINTS])
    write_csv(folder / f"{case}.csv", ("x", "y", "z", "label"), [(*position, pattern) for position in positions])
    return case, f"{case}.nii.gz", f"{case}.csv"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--config", type=Path, help="settings other than the quick preset's")
    options = parser.parse_args()
    folder = options.folder / f"seed-{options.seed}"
    if not (table := folder / "table.csv").exists():
        write_csv(table, ("case", "path", "points"), [draw_case(folder, n, options.seed) for n in range(CASES)])
    before, preset = os.times(), None if options.config else "quick"
    results = ct.run_study(
        "patterns", table, folder / "study", preset=preset, config=options.config, folds=3, networks=NETWORKS_2D
    )
    for name, figures in results.metrics["results"]["cross-validated"].items():
        print(f"{name:14} {figures['sn']['value']:.3f}")
    print("weights", results.metrics["members"])
    print(
        f"CPU seconds: {os.times().user - before.user:.0f}, and {os.times().system - before.system:.0f} in the kernel"
    )


if __name__ == "__main__":
    main()
