"""Kill each long command at seeded random moments, run it again, and compare with an unbroken run.

python tests/kill_and_resume.py [--kills 60] [--seed 0]
"""

import argparse
import math
import multiprocessing
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import torch
from sample_data import TINY_SETTINGS, write_slide_cohort

import wsi_ipf
import wsi_ipf.pathology.study.publish
from wsi_ipf.core.digests import full_file_digest
from wsi_ipf.workflow import training

GAN_SETTINGS = TINY_SETTINGS | {"generator": TINY_SETTINGS["generator"] | {"images": 400}}
STUDY_SETTINGS = TINY_SETTINGS | {"folds": 2, "finetune": {"min_steps": 10}}
COMMANDS = {
    "tile": lambda inputs, out: wsi_ipf.tile(inputs / "cohort.csv", out),
    "gan train": lambda inputs, out: wsi_ipf.train_generator(inputs / "store", out, **GAN_SETTINGS),
    "train": lambda inputs, out: wsi_ipf.train(inputs / "store", out, pretrain_on=inputs / "store", **TINY_SETTINGS),
    "study": lambda inputs, out: wsi_ipf.run_study(inputs / "cohort.csv", out, **STUDY_SETTINGS),
}
KILLS_PER_RUN = 3


def _child_main(command, inputs, out, started):
    torch.set_num_threads(1)
    training.CHECKPOINT_SECONDS = 0.1
    started.set()
    COMMANDS[command](inputs, out)


def run_in_child(command, inputs, out, kill_after=None):
    """Run a command in a new process, and return its seconds, or None if it was killed after `kill_after` seconds."""
    context = multiprocessing.get_context("forkserver")
    # These are loaded beforehand, so that kills land in the work.
    context.set_forkserver_preload(["wsi_ipf.pathology.study.publish", "torch._dynamo"])
    started = context.Event()
    process = context.Process(target=_child_main, args=(command, inputs, out, started))
    process.start()
    started.wait(120)
    start_time = time.monotonic()
    process.join(kill_after)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL), f"{command} failed"
    return time.monotonic() - start_time if process.exitcode == 0 else None


def file_digests(folder):
    """Return each file's digest by its relative path, but for locks and the files that hold the time of day."""
    files = (path for path in folder.rglob("*") if path.is_file() and "curves" not in path.parts)
    return {
        path.relative_to(folder): full_file_digest(path)
        for path in files
        if not path.name.endswith((".lock", "run.log"))
    }


def assert_finished_folders_are_complete(folder, expected, updated_in_place):
    """Check that whatever has a manifest under its final name is complete, unless it is updated in place."""
    digests = file_digests(folder)
    manifests = [path for path in digests if path.name in ("manifest.json", "part.json")]
    for manifest in manifests:
        if ".partial" in str(manifest) or manifest.parent in updated_in_place:
            continue
        for path, digest in expected.items():
            if path.parent == manifest.parent and path.suffix != ".html":
                assert digests.get(path) == digest, path


def prepare_inputs(folder):
    """Write the cohort and the store that the commands read, and return their folder."""
    wsi_ipf.tile(write_slide_cohort(folder, 6), folder / "store")
    return folder


def check_resumes_after_kills(command, inputs, folder, kills, seed):
    """Kill a command so many times, check that it always resumes to the same files, and return their number."""
    rng = random.Random(f"{command}{seed}")
    out = folder / "out"
    seconds = run_in_child(command, inputs, out)
    expected = file_digests(folder)
    updated_in_place = [Path("out"), Path("out/store")] if command in ("tile", "study") else []
    while kills > 0:
        shutil.rmtree(out)
        for attempt in range(min(kills, KILLS_PER_RUN)):
            kill_after = rng.uniform(0, seconds / (1 + attempt))
            finished = run_in_child(command, inputs, out, kill_after) is not None
            if finished:
                break
            kills -= 1
            assert_finished_folders_are_complete(folder, expected, updated_in_place)
        run_in_child(command, inputs, out)
        digests = file_digests(folder)
        assert digests == expected, f"{command}: {sorted(set(digests.items()) ^ set(expected.items()))[:6]}"
    return len(expected)


def main():
    """Share the kills among the commands, and check each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    kills = math.ceil(options.kills / len(COMMANDS))
    with tempfile.TemporaryDirectory() as folder:
        inputs = prepare_inputs(Path(folder) / "inputs")
        for command in COMMANDS:
            files = check_resumes_after_kills(command, inputs, Path(folder) / command, kills, options.seed)
            print(
                f"{command}: killed {kills} times; after each rerun, all {files} files equal an unbroken run's",
                flush=True,
            )


if __name__ == "__main__":
    main()
