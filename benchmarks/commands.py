"""CPU seconds of each command, on a small input and on ten times as much: python benchmarks/commands.py [NAME...]

Each command runs in a process of its own, so imports count. The networks are tiny and the slides drawn: this times
what surrounds the training, which the other benchmarks time.
"""

import argparse
import json
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import lru_cache
from pathlib import Path

import numpy as np

import wsi_ipf
from wsi_ipf.core.tables import write_csv
from wsi_ipf.ct.phantoms import Phantom
from wsi_ipf.pathology.demo.slides import MPP, draw_lung, write_svs

SCALES = (1, 10)
# The sizes of the small input.
CASES = 4
OUTLINES = 2000
SAMPLES = 50
SETTINGS = """
preset = "quick"
pretrained = false
backbones = ["test_resnet"]
input_px = 32
folds = 2
synthetic_per_class = 16
generator = { model = "dcgan", resolution = 16, max_channels = 8, images = 64 }
pretrain = { epochs = 1, batch = 16 }
finetune = { epochs = 0.1, min_steps = 5, batch = 16 }
"""
STUDY = "study cohort.csv -o study --config settings.toml"
# Each command's arguments, and the earlier commands whose output it reads. {samples} grows with the input.
COMMANDS: dict[str, tuple[str, tuple[str, ...]]] = {
    "help": ("--help", ()),
    "doctor": ("doctor", ()),
    "info": ("info {one}", ()),
    "cohort init": ("cohort init slides --pattern {{case}} -o drafted.csv", ()),
    "cohort split": ("cohort split cohort.csv -o split", ()),
    "tile": ("tile cohort.csv -o store", ()),
    "tile again": ("tile cohort.csv -o store", ("tile",)),
    "export": ("export store -o exported", ("tile",)),
    "gan train": ("gan train store -o generator --config settings.toml", ("tile",)),
    "gan sample": ("gan sample generator -o synthetic -n {samples}", ("gan train",)),
    "gan audit": ("gan audit synthetic --train store -o audited", ("gan sample",)),
    "features": ("features store -o features --config settings.toml", ("tile",)),
    "train": ("train store -o model --config settings.toml", ("tile",)),
    "study": (STUDY, ()),
    "study again": (STUDY, ("study",)),
    "status": ("status study", ("study",)),
    "compare": ("compare study study -o compared", ("study",)),
    "evaluate": ("evaluate model new.csv -o evaluated", ("train",)),
    "predict": ("predict model {new} -o predicted", ("train",)),
    "predict with outlines": ("predict model {one} --roi outlines.geojson -o outlined", ("train",)),
    "export model": ("export model -o exported-model", ("train",)),
    "ct density": ("ct density {scans} -o density.csv", ()),
}


def draw_slides(folder: Path, count: int) -> list[Path]:
    """Write slides that are each a quarter of a drawn lung, and return their paths. The even-numbered show IPF."""

    @lru_cache(2)
    def lung_quarters(seed: int) -> list[np.ndarray]:
        pixels = draw_lung(seed % 2 == 0, seed)[0]
        return [quarter for half in np.vsplit(pixels, 2) for quarter in np.hsplit(half, 2)]

    paths = [folder / f"{index:03d}.svs" for index in range(count)]
    for index, path in enumerate(paths):
        if not path.exists():
            pair, label = divmod(index, 2)
            lung, quarter = divmod(pair, 4)
            write_svs(path, lung_quarters(2 * lung + label)[quarter], MPP)
    return paths


def draw_scans(folder: Path, count: int) -> list[Path]:
    """Write CT phantoms, and return their paths."""
    paths = [folder / f"phantom-{seed}.nii.gz" for seed in range(count)]
    for seed, path in enumerate(paths):
        if not path.exists():
            scan = Phantom(seed).to_scan("smooth")
            scan.write(scan.hu, path)
    return paths


def write_outlines(path: Path, count: int, width: int, height: int) -> None:
    """Write a GeoJSON file of small 16-sided rings, in rows that cover 70% of the slide."""
    step = (width * height / count) ** 0.5 * 0.97
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)[[*range(16), 0]]
    ring = np.column_stack([np.cos(angles), np.sin(angles)]) * 0.48 * step
    centres = np.mgrid[step / 2 : width : step, step / 2 : height : step].reshape(2, -1).T[:count]
    shapes = [{"type": "Polygon", "coordinates": [(centre + ring).round(2).tolist()]} for centre in centres]
    features = [{"type": "Feature", "geometry": shape, "properties": {"objectType": "annotation"}} for shape in shapes]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def prepare_inputs(folder: Path, slides: list[Path], scale: int) -> dict[str, object]:
    """Write the inputs of one scale into a fresh folder, and return the values of the commands' placeholders."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "slides").mkdir(parents=True)
    (folder / "settings.toml").write_text(SETTINGS)
    cohort_slides = slides[: CASES * scale]
    new_slides = slides[CASES * scale : (CASES + 2) * scale]
    for name, paths in (("cohort.csv", cohort_slides), ("new.csv", new_slides)):
        rows = [(f"case-{path.stem}", "NSIP" if int(path.stem) % 2 else "IPF", path) for path in paths]
        write_csv(folder / name, ("case", "label", "path"), rows)
    for path in cohort_slides:
        (folder / "slides" / path.name).symlink_to(path)
    info = wsi_ipf.slide_info(new_slides[0])
    write_outlines(folder / "outlines.geojson", OUTLINES * scale, info["width"], info["height"])
    files = {"new": new_slides[:scale], "one": new_slides[:1], "scans": draw_scans(folder.parent, scale)}
    return {"samples": SAMPLES * scale, **{name: shlex.join(map(str, paths)) for name, paths in files.items()}}


def with_prerequisites(names: list[str]) -> list[str]:
    """Return these commands and those whose output they read, in the order in which they must run."""
    wanted = set(names)
    for name, (_, prerequisites) in reversed(COMMANDS.items()):
        if name in wanted:
            wanted.update(prerequisites)
    return [name for name in COMMANDS if name in wanted]


def children_cpu_seconds() -> float:
    """Return the CPU time of all the child processes that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_command(arguments: str, folder: Path) -> float:
    """Run `wsi-ipf` in a folder, and return its CPU seconds. Exit if it fails."""
    before = children_cpu_seconds()
    command = [sys.executable, "-m", "wsi_ipf", *shlex.split(arguments)]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if process.returncode > 1 or "Traceback" in process.stderr:  # 1 is the audit's verdict on so small a generator
        sys.exit(f"{arguments}\n{process.stdout}{process.stderr}")
    return children_cpu_seconds() - before


def main() -> None:
    """Time the commands at both scales, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(COMMANDS)}")
    parser.add_argument(
        "--folder", type=Path, help="keep the drawn slides here, and the outputs in its times-1 and times-10"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root = (options.folder or Path(temporary)).resolve()
        root.mkdir(exist_ok=True)
        slides = draw_slides(root, (CASES + 2) * max(SCALES))
        folders = {scale: root / f"times-{scale}" for scale in SCALES}
        placeholders = {scale: prepare_inputs(folders[scale], slides, scale) for scale in SCALES}
        print("| Command | Small | Ten times |\n|---|---|---|")
        for name in with_prerequisites(options.names or list(COMMANDS)):
            arguments, _ = COMMANDS[name]
            small, large = (time_command(arguments.format(**placeholders[scale]), folders[scale]) for scale in SCALES)
            print(f"| {name} | {small:.1f} | {large:.1f} |", flush=True)


if __name__ == "__main__":
    main()
