"""Kill each long command at seeded random moments, run it again, and compare with an unbroken run.

python tests/kill_and_resume.py [--kills 60] [--seed 0]
"""

import argparse
import multiprocessing
import random
import shutil
import tempfile
import time
from pathlib import Path

import torch
from sample_data import TINY_SETTINGS, write_slide_cohort

import wsi_ipf
import wsi_ipf.pathology.study.publish
from wsi_ipf.core.digests import full_file_digest
from wsi_ipf.workflow import training

COMMANDS = {
    "tile": lambda inputs, out: wsi_ipf.tile(inputs / "cohort.csv", out),
    "gan train": lambda inputs, out: wsi_ipf.train_generator(
        inputs / "store", out, **TINY_SETTINGS | {"generator": TINY_SETTINGS["generator"] | {"images": 400}}
    ),
    "train": lambda inputs, out: wsi_ipf.train(inputs / "store", out, pretrain_on=inputs / "store", **TINY_SETTINGS),
    "study": lambda inputs, out: wsi_ipf.run_study(
        inputs / "cohort.csv", out, folds=2, **TINY_SETTINGS | {"finetune": {"min_steps": 10}}
    ),
}
KILLS_A_RUN = 3


def _run(command, inputs, out, started):
    torch.set_num_threads(1)
    training.CHECKPOINT_SECONDS = 0.1
    started.set()
    COMMANDS[command](inputs, out)


def run(command, inputs, out, kill_after=None):
    """The seconds it took, or None if it was killed first."""
    context = multiprocessing.get_context("forkserver")
    # Loaded beforehand, so that kills land in the work.
    context.set_forkserver_preload(["wsi_ipf.pathology.study.publish", "torch._dynamo"])
    process = context.Process(target=_run, args=(command, inputs, out, started := context.Event()))
    process.start()
    started.wait(120)
    began = time.monotonic()
    process.join(kill_after)
    process.kill()
    process.join()
    assert process.exitcode in (0, -9), f"{command} failed"
    return time.monotonic() - began if process.exitcode == 0 else None


def contents(folder):
    """TensorBoard's files and the log hold the time of day."""
    files = (path for path in folder.rglob("*") if path.is_file() and "curves" not in path.parts)
    return {
        path.relative_to(folder): full_file_digest(path)
        for path in files
        if not path.name.endswith((".lock", "run.log"))
    }


def require_whole(folder, expected, in_place):
    """Whatever has a manifest under its final name is complete, except the folders that are updated in place."""
    found = contents(folder)
    for manifest in (path for path in found if path.name in ("manifest.json", "part.json")):
        if ".partial" not in str(manifest) and manifest.parent not in in_place:
            assert all(
                found.get(path) == digest
                for path, digest in expected.items()
                if path.parent == manifest.parent and path.suffix != ".html"
            )


def prepare_inputs(folder):
    wsi_ipf.tile(write_slide_cohort(folder, 6), folder / "store")
    return folder


def check_resumes_after_kills(command, inputs, folder, kills, seed):
    moments, out = random.Random(f"{command}{seed}"), folder / "out"
    seconds, expected = run(command, inputs, out), contents(folder)
    in_place = [Path("out"), Path("out/store")] if command in ("tile", "study") else []
    while kills > 0:
        shutil.rmtree(out)
        for number in range(min(kills, KILLS_A_RUN)):
            if run(command, inputs, out, moments.uniform(0, seconds / (1 + number))):
                break
            kills -= 1
            require_whole(folder, expected, in_place)
        run(command, inputs, out)
        found = contents(folder)
        assert found == expected, f"{command}: {sorted(set(found.items()) ^ set(expected.items()))[:6]}"
    return len(expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        inputs, each = prepare_inputs(Path(folder) / "inputs"), -(-options.kills // len(COMMANDS))
        for command in COMMANDS:
            files = check_resumes_after_kills(command, inputs, Path(folder) / command, each, options.seed)
            print(
                f"{command}: killed {each} times; after each rerun, all {files} files equal an unbroken run's",
                flush=True,
            )


if __name__ == "__main__":
    main()
