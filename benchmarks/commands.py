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

SCALES, CASES, OUTLINES, SAMPLES = (1, 10), 4, 2000, 50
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
# A name, its arguments, and the earlier ones whose output it reads. {samples} grows with the input.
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
    """Each is a quarter of a drawn lung. Those with even numbers show IPF."""
    lung = lru_cache(2)(lambda seed: draw_lung(seed % 2 == 0, seed)[0])
    paths = [folder / f"{number:03d}.svs" for number in range(count)]
    for number, path in enumerate(paths):
        if not path.exists():
            pair, label = divmod(number, 2)
            halves = np.vsplit(lung(pair // 4 * 2 + label), 2)
            write_svs(path, [quarter for half in halves for quarter in np.hsplit(half, 2)][pair % 4], MPP)
    return paths


def write_outlines(path: Path, count: int, width: int, height: int) -> None:
    """Small rings of 16 corners in rows, which cover 70% of the slide."""
    step = (width * height / count) ** 0.5 * 0.97
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)[[*range(16), 0]]
    ring = np.column_stack([np.cos(angles), np.sin(angles)]) * 0.48 * step
    centres = np.mgrid[step / 2 : width : step, step / 2 : height : step].reshape(2, -1).T[:count]
    shapes = [{"type": "Polygon", "coordinates": [(centre + ring).round(2).tolist()]} for centre in centres]
    features = [{"type": "Feature", "geometry": shape, "properties": {"objectType": "annotation"}} for shape in shapes]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def prepare(folder: Path, drawn: list[Path], scale: int) -> dict[str, object]:
    """Returns what the commands' arguments leave open."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "slides").mkdir(parents=True)
    (folder / "settings.toml").write_text(SETTINGS)
    own, new = drawn[: CASES * scale], drawn[CASES * scale : (CASES + 2) * scale]
    for name, slides in (("cohort.csv", own), ("new.csv", new)):
        rows = [(f"case-{path.stem}", "NSIP" if int(path.stem) % 2 else "IPF", path) for path in slides]
        write_csv(folder / name, ("case", "label", "path"), rows)
    for path in own:
        (folder / "slides" / path.name).symlink_to(path)
    size = wsi_ipf.slide_info(new[0])
    write_outlines(folder / "outlines.geojson", OUTLINES * scale, size["width"], size["height"])
    scans = draw_scans(folder.parent, scale)
    lists = {"new": new[:scale], "one": new[:1], "scans": scans}
    return {"samples": SAMPLES * scale, **{name: shlex.join(map(str, paths)) for name, paths in lists.items()}}


def draw_scans(folder: Path, count: int) -> list[Path]:
    paths = [folder / f"phantom-{number}.nii.gz" for number in range(count)]
    for number, path in enumerate(paths):
        if not path.exists():
            scan = Phantom(number).to_scan("smooth")
            scan.write(scan.hu, path)
    return paths


def with_needs(names: list[str]) -> list[str]:
    wanted = set(names)
    for name in reversed(COMMANDS):
        wanted |= set(COMMANDS[name][1] if name in wanted else ())
    return [name for name in COMMANDS if name in wanted]


def cpu_seconds(arguments: str, folder: Path) -> float:
    def so_far() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = so_far()
    command = [sys.executable, "-m", "wsi_ipf", *shlex.split(arguments)]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if ran.returncode > 1 or "Traceback" in ran.stderr:  # 1 is the audit's verdict on so small a generator
        sys.exit(f"{arguments}\n{ran.stdout}{ran.stderr}")
    return so_far() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(COMMANDS)}")
    parser.add_argument(
        "--folder", type=Path, help="keep the drawn slides here, and the outputs in its times-1 and times-10"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root = (options.folder or Path(temporary)).resolve()
        root.mkdir(exist_ok=True)
        drawn = draw_slides(root, (CASES + 2) * max(SCALES))
        inputs = {root / f"times-{scale}": prepare(root / f"times-{scale}", drawn, scale) for scale in SCALES}
        print("| Command | Small | Ten times |\n|---|---|---|")
        for name in with_needs(options.names or list(COMMANDS)):
            seconds = [cpu_seconds(COMMANDS[name][0].format(**blanks), folder) for folder, blanks in inputs.items()]
            print(f"| {name} | {seconds[0]:.1f} | {seconds[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
