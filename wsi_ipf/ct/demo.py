"""The command `ct demo`, which draws phantoms with a table for each method, and runs the four studies on them."""

from pathlib import Path

import numpy as np

from wsi_ipf.core.arrays import LabelVolume
from wsi_ipf.core.digests import digest
from wsi_ipf.core.progress import SILENT, Reporter, log_to_folder
from wsi_ipf.core.tables import write_csv
from wsi_ipf.ct.patterns.training import INTERSTITIAL_PATTERNS, PATTERN_NAMES
from wsi_ipf.ct.phantoms import ORIGIN, SCANNERS, Phantom
from wsi_ipf.ct.scans.scan import PHANTOM_NOTE
from wsi_ipf.ct.study.registry import METHOD_NAMES
from wsi_ipf.ct.study.run import run_study
from wsi_ipf.ct.table import GRADE_NAMES, ILA, INDETERMINATE, NO_ILA
from wsi_ipf.ct.texture.method import TextureMethod
from wsi_ipf.experiment.results import Results
from wsi_ipf.workflow.artifacts import Artifact, write_manifest
from wsi_ipf.workflow.folders import build_folder, claim_folder, is_finished

PHANTOMS_FOLDER = "phantoms"
DRAWING_VERSION = 1
POINTS_PER_PATTERN = 10
TEXTURE_ONLY_PATTERNS = ("consolidation", "honeycombing")  # `ct patterns` does not know them

RowsByMethod = dict[str, dict[str, str]]  # a phantom's cells in the table of each method that uses it


def run_demo(output: Path | str = "ct-demo", *, reporter: Reporter = SILENT) -> dict[str, Results]:
    """Draw chest phantoms, and run a quick study of each CT method on them.

    Args:
        output: The folder to write. It gets `phantoms`, and a study folder that is named after each method.
        reporter: Shows the progress. By default nothing is shown.

    Returns:
        Each study's results, by the name of its method.

    Raises:
        InputError: If the folder holds something other than this demo.
    """
    output = Path(output)
    with claim_folder(output, "ct demo", (PHANTOMS_FOLDER, *METHOD_NAMES)), log_to_folder(reporter, output) as reporter:
        tables = write_phantom_cohorts(output / PHANTOMS_FOLDER, reporter=reporter)
        results = {
            method: run_study(method, tables[method], output / method, preset="quick", reporter=reporter)
            for method in METHOD_NAMES
        }
        study_keys = [Artifact.open(output / method).key for method in METHOD_NAMES]
        write_manifest(output, "ct demo", digest(study_keys))
    return results


def write_phantom_cohorts(
    folder: Path, diffuse: int = 12, graded: int = 18, reporter: Reporter = SILENT
) -> dict[str, Path]:
    """Write phantoms with their annotations, unless the folder already holds the same ones.

    Args:
        folder: The folder to write.
        diffuse: The number of phantoms with patterns of diffuse disease, for `texture` and `patterns`.
        graded: The number of phantoms with graded fibrosis and nodules, for `ila` and `nodules`.
        reporter: Shows the progress.

    Returns:
        The path of each method's table, by the method's name. A method without phantoms has no file there.
    """
    key = digest("phantoms", DRAWING_VERSION, diffuse, graded)
    total = diffuse + graded
    if not is_finished(folder, key):
        with build_folder(folder, key) as partial, reporter.track(f"Drawing {total} phantoms") as progress:
            tables: dict[str, list[dict[str, str]]] = {method: [] for method in METHOD_NAMES}
            for index in range(total):
                for method, row in _write_phantom(partial, index, is_diffuse=index < diffuse).items():
                    tables[method].append(row)
                progress(index + 1, total)
            for method, rows in tables.items():
                if rows:
                    write_csv(partial / f"{method}.csv", list(rows[0]), (row.values() for row in rows))
            write_manifest(partial, "drawn cohort", key)
    return {method: folder / f"{method}.csv" for method in METHOD_NAMES}


def _write_phantom(folder: Path, index: int, is_diffuse: bool) -> RowsByMethod:
    """Draw one phantom, and write its scan and its annotations."""
    case = f"phantom-{index + 1:02d}"
    scanner = list(SCANNERS)[index % 2]
    grade = index // 2 % 3  # every grade occurs on both scanners
    phantom = Phantom(index)
    if is_diffuse:
        rows = _add_diffuse_disease(phantom, folder, case, has_ila=grade != NO_ILA)
    else:
        rows = {"ila": _add_graded_fibrosis(phantom, folder, case, grade)}
        rows["nodules"] = _add_nodules(phantom, folder, case)
    scan = phantom.to_scan(scanner)
    scan_file = f"{case}.nii.gz"
    scan.write(scan.hu, folder / scan_file, PHANTOM_NOTE)
    if is_diffuse:
        scan.write(_texture_reference(phantom), folder / rows["texture"]["reference"])
    return {method: {"case": case, "path": scan_file, "scanner": scanner, **cells} for method, cells in rows.items()}


def _add_diffuse_disease(phantom: Phantom, folder: Path, case: str, has_ila: bool) -> RowsByMethod:
    """Add every pattern, or emphysema alone if there is to be no ILA, and write each method's table of points."""
    patterns = [*PATTERN_NAMES[1:], *TEXTURE_ONLY_PATTERNS]
    if not has_ila:
        patterns = [name for name in patterns if name not in (*INTERSTITIAL_PATTERNS, *TEXTURE_ONLY_PATTERNS)]
    phantom.add_patterns(patterns)
    points = phantom.sample_points(POINTS_PER_PATTERN)

    known_patterns = {
        "texture": (*TextureMethod.vocabulary.names, "centrilobular emphysema"),
        "patterns": PATTERN_NAMES,
    }
    rows = {}
    for method, names in known_patterns.items():
        points_file = f"{case}-{method}.csv"
        known_points = [(*position.round(2), name) for position, name in points if name in names]
        write_csv(folder / points_file, ("x", "y", "z", "label"), known_points)
        rows[method] = {"points": points_file}
    rows["texture"]["reference"] = f"{case}-reference.nii.gz"
    rows["patterns"]["label"] = GRADE_NAMES[ILA if has_ila else NO_ILA]
    return rows


def _texture_reference(phantom: Phantom) -> LabelVolume:
    """Return the true label map for `ct texture`, in which the patterns that it does not know stay unlabelled."""
    vocabulary = TextureMethod.vocabulary
    reference = (phantom.lungs > 0).astype(np.uint8)
    for pattern, region in phantom.regions.items():
        if pattern in vocabulary.names or pattern in vocabulary.merged:
            reference[region] = 1 + vocabulary.class_index(pattern, ())
        else:
            reference[region] = 0
    return reference


def _add_graded_fibrosis(phantom: Phantom, folder: Path, case: str, grade: int) -> dict[str, str]:
    """Add basal fibrosis of an ILA grade, write the grades of its slices, and return the cells for `ct ila`."""
    slices_file = ""
    if grade != NO_ILA:
        rng = phantom.rng
        if grade == ILA:
            top = phantom.add_fibrosis("reticular", below_mm=rng.uniform(30, 56), depth_mm=rng.uniform(10, 16))
        else:
            top = phantom.add_fibrosis("reticular", below_mm=rng.uniform(8, 16), depth_mm=8, strength=0.4)
        slices_file = f"{case}-slices.csv"
        ranges = [(ORIGIN[2], top, GRADE_NAMES[grade]), (top + 4, ORIGIN[2] + 78, GRADE_NAMES[NO_ILA])]
        write_csv(folder / slices_file, ("z", "to_z", "label"), ranges)
    # A simulated second reader misses half of the indeterminate cases.
    second_grade = NO_ILA if grade == INDETERMINATE and phantom.seed % 2 else grade
    return {"label": GRADE_NAMES[grade], "slices": slices_file, "reader_1": str(grade), "reader_2": str(second_grade)}


def _add_nodules(phantom: Phantom, folder: Path, case: str) -> dict[str, str]:
    """Add three solid and two ground-glass nodules, write their table, and return the cells for `ct nodules`."""
    for _ in range(3):
        phantom.add_nodule(phantom.rng.uniform(4.5, 12), ground_glass=False)
    for _ in range(2):
        phantom.add_nodule(phantom.rng.uniform(8, 14), ground_glass=True)
    nodules_file = f"{case}-nodules.csv"
    write_csv(folder / nodules_file, ("x", "y", "z", "diameter_mm", "label"), phantom.nodules)
    return {"nodules": nodules_file}
