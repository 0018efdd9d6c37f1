"""Time, memory and disk of `study --features` and `predict`: python benchmarks/feature_study.py FOLDER FILES

The files are noise, as CLAM writes them. Each command runs in a process of its own. Further options go to `study`.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np

from wsi_ipf.core.tables import write_csv

PATCH_PX = 256
PATCHES_PER_ROW = 110


def write_cohort(folder: Path, files: int, patches: int, width: int) -> None:
    """Write a table of as many cases as files, and those of the files that are not there yet."""
    (folder / "features").mkdir(parents=True, exist_ok=True)
    rows, columns = np.divmod(np.arange(patches), PATCHES_PER_ROW)
    for case in range(files):
        path = folder / f"features/slide-{case:04d}.h5"
        if not path.exists():
            with h5py.File(path, "w") as file:
                file["features"] = np.random.default_rng(case).random((patches, width), np.float32) + case % 2 / 500
                file["coords"] = PATCH_PX * np.column_stack([columns, rows])
    table = [(f"case-{case}", ("IPF", "NSIP")[case % 2], f"slide-{case:04d}.svs") for case in range(files)]
    write_csv(folder / "cohort.csv", ("case", "label", "path"), table)


def run_command(folder: Path, *arguments: str) -> None:
    """Run a command that writes a folder of its own name, and print its forecast and what it took."""
    output = folder / arguments[0]
    shutil.rmtree(output, ignore_errors=True)
    command = [sys.executable, "-m", "wsi_ipf", *arguments, "-o", output.name]
    started = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(printed)
    for forecast in re.findall(r"^(?:Estimated time|Disk): .*", printed, re.MULTILINE):
        print(forecast)
    written = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    print(
        f"{arguments[0]}: {time.perf_counter() - started:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} CPU-s, "
        f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB of memory, {written / 1e9:.2f} GB written",
        flush=True,
    )


def main() -> None:
    """Write the cohort, run a study on it, and score its files with the study's model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("files", type=int)
    parser.add_argument("--patches", type=int, default=11_000)
    parser.add_argument("--width", type=int, default=1024)
    options, study_options = parser.parse_known_args()
    write_cohort(options.folder, options.files, options.patches, options.width)
    run_command(options.folder, "study", "cohort.csv", "--features", "features", *study_options)
    run_command(options.folder, "predict", "study/model", "cohort.csv", "--features", "features")


if __name__ == "__main__":
    main()
