"""`ct demo`: draw phantoms, and run a study of each method on them."""

from pathlib import Path

import numpy as np

from wsi_ipf.core.digests import digest
from wsi_ipf.core.progress import SILENT, Reporter, log_to_folder
from wsi_ipf.core.tables import write_csv
from wsi_ipf.ct.patterns.training import INTERSTITIAL_PATTERNS, PATTERN_NAMES
from wsi_ipf.ct.phantoms import ORIGIN, SCANNERS, Phantom
from wsi_ipf.ct.scans.scan import PHANTOM_NOTE
from wsi_ipf.ct.study.registry import METHOD_NAMES
from wsi_ipf.ct.study.run import run_study
from wsi_ipf.ct.table import GRADE_NAMES, ILA, INDETERMINATE
from wsi_ipf.ct.texture.method import TextureMethod
from wsi_ipf.experiment.results import Results
from wsi_ipf.workflow.artifacts import Artifact, write_manifest
from wsi_ipf.workflow.folders import build_folder, claim_folder, is_finished

PHANTOMS, DRAWING_VERSION = "phantoms", 1
POINTS_A_PATTERN = 10
ONLY_TEXTURE = ("consolidation", "honeycombing")


def run_demo(output: Path | str = "ct-demo", *, reporter: Reporter = SILENT) -> dict[str, Results]:
    """Draw phantoms into `output/phantoms`, and run a quick study of each method into a folder of its name."""
    output = Path(output)
    with claim_folder(output, "ct demo", (PHANTOMS, *METHOD_NAMES)), log_to_folder(reporter, output) as reporter:
        tables = write_phantom_cohorts(output / PHANTOMS, reporter=reporter)
        results = {
            name: run_study(name, tables[name], output / name, preset="quick", reporter=reporter)
            for name in METHOD_NAMES
        }
        write_manifest(output, "ct demo", digest([Artifact.open(output / name).key for name in METHOD_NAMES]))
    return results


def write_phantom_cohorts(
    folder: Path, diffuse: int = 12, graded: int = 18, reporter: Reporter = SILENT
) -> dict[str, Path]:
    """Write phantoms with patterns, and others with fibrosis and nodules. Returns each method's table."""
    if not is_finished(folder, key := digest("phantoms", DRAWING_VERSION, diffuse, graded)):
        with build_folder(folder, key) as partial, reporter.track(f"Drawing {diffuse + graded} phantoms") as update:
            tables: dict[str, list[dict[str, str]]] = {name: [] for name in METHOD_NAMES}
            for number in range(diffuse + graded):
                case, scanner = f"phantom-{number + 1:02d}", list(SCANNERS)[number % 2]
                phantom = Phantom(number)
                own = (_diffuse if number < diffuse else _graded)(phantom, partial / case, number // 2 % 3)
                scan = phantom.to_scan(scanner)
                scan.write(scan.hu, partial / f"{case}.nii.gz", PHANTOM_NOTE)
                if "texture" in own:
                    scan.write(_reference(phantom), partial / own["texture"]["reference"])
                for name, cells in own.items():
                    tables[name].append({"case": case, "path": f"{case}.nii.gz", "scanner": scanner, **cells})
                update(number + 1, diffuse + graded)
            for name, rows in tables.items():
                if rows:
                    write_csv(partial / f"{name}.csv", list(rows[0]), (row.values() for row in rows))
            write_manifest(partial, "drawn cohort", key)
    return {name: folder / f"{name}.csv" for name in METHOD_NAMES}


def _diffuse(phantom: Phantom, stem: Path, turn: int) -> dict[str, dict[str, str]]:
    """A third have emphysema alone."""
    every = [*PATTERN_NAMES[1:], *ONLY_TEXTURE]
    phantom.add_patterns([name for name in every if turn or name not in (*INTERSTITIAL_PATTERNS, *ONLY_TEXTURE)])
    points, files = phantom.points(POINTS_A_PATTERN), {}
    for method, names in (
        ("texture", (*TextureMethod.vocabulary.names, "centrilobular emphysema")),
        ("patterns", PATTERN_NAMES),
    ):
        files[method] = f"{stem.name}-{method}.csv"
        rows = [(*position.round(2), name) for position, name in points if name in names]
        write_csv(stem.with_name(files[method]), ("x", "y", "z", "label"), rows)
    return {
        "texture": {"points": files["texture"], "reference": f"{stem.name}-reference.nii.gz"},
        "patterns": {"points": files["patterns"], "label": GRADE_NAMES[ILA if turn else 0]},
    }


def _reference(phantom: Phantom) -> np.ndarray:
    """Patterns that `ct texture` does not know stay unlabelled."""
    known, reference = TextureMethod.vocabulary, (phantom.lungs > 0).astype(np.uint8)
    for name, region in phantom.regions.items():
        reference[region] = 1 + known.class_index(name, ()) if name in (*known.names, *known.merged) else 0
    return reference


def _graded(phantom: Phantom, stem: Path, grade: int) -> dict[str, dict[str, str]]:
    random, slices = phantom.random, ""
    if grade:
        extent = (
            (random.uniform(30, 56), random.uniform(10, 16), 1) if grade == ILA else (random.uniform(8, 16), 8, 0.4)
        )
        top, slices = phantom.add_fibrosis("reticular", *extent), f"{stem.name}-slices.csv"
        rows = [(ORIGIN[2], top, GRADE_NAMES[grade]), (top + 4, ORIGIN[2] + 78, GRADE_NAMES[0])]
        write_csv(stem.with_name(slices), ("z", "to_z", "label"), rows)
    for ground_glass in (False, False, False, True, True):
        phantom.add_nodule(random.uniform(8, 14) if ground_glass else random.uniform(4.5, 12), ground_glass)
    write_csv(
        stem.with_name(nodules := f"{stem.name}-nodules.csv"), ("x", "y", "z", "diameter_mm", "label"), phantom.nodules
    )
    # A drawn second reader, who misses half of the indeterminate cases.
    second = 0 if grade == INDETERMINATE and phantom.seed % 2 else grade
    readers = {"reader_1": str(grade), "reader_2": str(second)}
    return {"ila": {"label": GRADE_NAMES[grade], "slices": slices, **readers}, "nodules": {"nodules": nodules}}
