"""The CUDA path, on a stand-in for the device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import stand_in_gpu

pytestmark = pytest.mark.slow


@pytest.mark.skipif(
    not stand_in_gpu.IS_SUPPORTED and not os.environ.get("CI"), reason="needs Linux, and a build of torch for CUDA"
)
def test_everything_runs_on_the_stand_in(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "scratch"]
    process = subprocess.run(
        [*command, Path(__file__).with_name("scenarios.py")],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"},  # a real GPU must stay out of it
        capture_output=True,
        text=True,
    )
    hint = f"The stand-in patches private parts of torch {stand_in_gpu.KNOWN_TORCH}, which another may have changed."
    assert process.returncode == 0, process.stdout + process.stderr + hint
