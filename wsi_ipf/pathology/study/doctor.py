"""What this machine can do, and how to mend what it cannot."""

import shutil
import subprocess
from collections.abc import Iterator
from importlib import import_module, metadata
from pathlib import Path
from typing import Literal, NamedTuple

from wsi_ipf.core.errors import EXTRAS, missing_extra_message
from wsi_ipf.core.progress import pluralise
from wsi_ipf.core.threads import available_cores

# By the module to import: its package, and what it is needed for.
READERS = {
    "openslide": ("openslide-bin", "NDPI, MIRAX, DICOM and other slides"),
    "tifffile": ("tifffile", "SVS and TIFF"),
    "pylibCZIrw.czi": ("pylibCZIrw", "CZI"),
    "imagecodecs": ("imagecodecs", "JPEG 2000, JPEG XR and zstd"),
    "zarr": ("zarr", "stores and OME-Zarr"),
    "cv2": ("opencv-python-headless", "resizing"),
}
STUDY_GB = 50  # a standard study of the paper's size


class DoctorCheck(NamedTuple):
    """One line of the doctor's report.

    Attributes:
        topic: The heading under which it is printed, such as "Devices".
        state: "ok", "note" for a limit that a study can run with, or "broken".
        text: What was found.
        remedy: What the user can do about it, if anything.
    """

    topic: str
    state: Literal["ok", "note", "broken"]
    text: str
    remedy: str = ""


def diagnose(folder: Path | str = ".") -> list[DoctorCheck]:
    """Check the devices, slide readers, extras, weights and free disk space. Nothing is downloaded.

    Args:
        folder: Where results are to go. It need not exist yet.

    Returns:
        The checks, each with its `topic`, `state`, `text` and `remedy`.
    """
    checks = [*_check_devices(), *_check_readers(), *_check_extras()]
    if not any(check.state == "broken" for check in checks):  # finding the weights imports most of the package
        checks += _check_weights()
    return [*checks, _check_disk(Path(folder).resolve())]


def _check_devices() -> Iterator[DoctorCheck]:
    import torch

    from wsi_ipf.workflow import devices
    from wsi_ipf.workflow.devices import ComputeConfig

    precision = "bfloat16" if ComputeConfig.for_device("cpu").autocast else "float32"
    yield DoctorCheck(
        "Devices", "ok", f"cpu: {pluralise(available_cores(), 'core')}, {precision}; torch {torch.__version__}"
    )
    for gpu in map(devices.probe_gpu, devices.gpu_indices()):
        if gpu.fault:
            yield DoctorCheck("Devices", "broken", f"{gpu.number}: {gpu.fault}", devices.GPU_REMEDY)
        else:
            memory = f"{gpu.free_bytes / 2**30:.0f} of {gpu.total_bytes / 2**30:.0f} GB free"
            yield DoctorCheck("Devices", "ok", f"{gpu.number}: {gpu.name}, {memory}")
    if not devices.gpu_indices():
        remedy = "Check CUDA_VISIBLE_DEVICES, and install the build of torch that pytorch.org names for your driver."
        advice = "Without one, a study leaves out the arms that train networks. --preset quick is a trial of the GAN."
        yield DoctorCheck("Devices", "note", "torch sees no GPU", remedy if _driver_sees_gpu() else advice)


def _driver_sees_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0


def _check_readers() -> Iterator[DoctorCheck]:
    for module, (package, purpose) in READERS.items():
        try:
            import_module(module)
            yield DoctorCheck("Readers", "ok", f"{package} {metadata.version(package)}: {purpose}")
        except (ImportError, OSError) as error:
            yield DoctorCheck(
                "Readers", "broken", f"{package}: {error}", f"Run: pip install --force-reinstall {package}"
            )


def _check_extras() -> Iterator[DoctorCheck]:
    for extra in EXTRAS:
        if remedy := missing_extra_message(extra):
            yield DoctorCheck("Extras", "note", f"{extra} is missing", remedy)
        else:
            yield DoctorCheck("Extras", "ok", extra)


def _check_weights() -> Iterator[DoctorCheck]:
    from wsi_ipf.experiment.hub import WEIGHTS_DIR_VARIABLE, find_local_hub_file
    from wsi_ipf.pathology.recipe.settings import PRESETS, Recipe
    from wsi_ipf.pathology.study.weights import required_weight_files

    for preset in PRESETS:
        files = required_weight_files(Recipe.load(preset, None))
        missing = [repository for repository, name in files if not find_local_hub_file(repository, name)]
        if missing:
            remedy = (
                f"They download on first use. Without internet, run `wsi-ipf weights fetch --preset {preset} -o DIR` "
                f"elsewhere, copy DIR here, and set {WEIGHTS_DIR_VARIABLE} to it."
            )
            yield DoctorCheck("Weights", "note", f"{preset}: lacks {', '.join(missing)}", remedy)
        else:
            yield DoctorCheck("Weights", "ok", f"{preset}: all here")


def _check_disk(folder: Path) -> DoctorCheck:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free_gb = shutil.disk_usage(existing).free / 1e9
    text = f"{free_gb:,.0f} GB free in {existing}"
    if free_gb >= STUDY_GB:
        return DoctorCheck("Disk", "ok", text)
    remedy = f"A standard study can take {STUDY_GB} GB. Put -o on a larger disk; `study --dry-run` gives the figure."
    return DoctorCheck("Disk", "note", text, remedy)
