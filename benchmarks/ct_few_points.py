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
CASES = 25
POINTS_PER_CASE = 7
SLICE_INDICES = [8, 18, 28]


def draw_case(folder: Path, index: int, seed: int) -> tuple[str, str, str]:
    """Write one case's scan and points, and return its row of the cohort table."""
    case = f"case-{index}"
    pattern = PATTERNS[index % 3]
    phantom = Phantom(1000 * seed + index)
    rng = phantom.rng

    lung = phantom.lungs > 0
    affected = lung & (phantom.wall < 14) if pattern == "paraseptal emphysema" else lung
    diseased = draw_pattern_texture(pattern, phantom.hu, phantom.wall, np.array([2, 0.8, 0.8]), rng)
    severity = rng.uniform(0.15, 0.7)
    breath_hu = rng.normal(0, 20)
    phantom.hu += affected * severity * (diseased - phantom.hu) + lung * breath_hu

    scan = phantom.to_scan(rng.choice(list(SCANNERS)))
    scan = replace(scan, hu=scan.hu[SLICE_INDICES], spacing=scan.spacing * (25, 1, 1))
    scan.write(scan.hu, folder / f"{case}.nii.gz", PHANTOM_NOTE)

    allowed = (affected & (phantom.wall > 5) & (np.abs(phantom.x) > 50))[SLICE_INDICES]
    positions = scan.index_to_lps(rng.permutation(np.argwhere(allowed))[:POINTS_PER_CASE])
    write_csv(folder / f"{case}.csv", ("x", "y", "z", "label"), [(*position, pattern) for position in positions])
    return case, f"{case}.nii.gz", f"{case}.csv"


def main() -> None:
    """Draw the cohort unless it exists, run the study, and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--config", type=Path, help="settings other than the quick preset's")
    options = parser.parse_args()

    folder = options.folder / f"seed-{options.seed}"
    table = folder / "table.csv"
    if not table.exists():
        write_csv(table, ("case", "path", "points"), [draw_case(folder, index, options.seed) for index in range(CASES)])

    preset = None if options.config else "quick"
    before = os.times()
    results = ct.run_study(
        "patterns", table, folder / "study", preset=preset, config=options.config, folds=3, networks=NETWORKS_2D
    )
    for name, metrics in results.metrics["results"]["cross-validated"].items():
        print(f"{name:14} {metrics['sn']['value']:.3f}")
    print("weights", results.metrics["members"])
    after = os.times()
    print(f"CPU seconds: {after.user - before.user:.0f}, and {after.system - before.system:.0f} in the kernel")


if __name__ == "__main__":
    main()
