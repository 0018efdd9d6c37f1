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
    topic: str
    state: Literal["ok", "note", "broken"]
    text: str
    remedy: str = ""


def diagnose(folder: Path | str = ".") -> list[DoctorCheck]:
    """Devices, readers, extras, weights and the free disk at `folder`. Nothing is downloaded."""
    checks = [*_devices(), *_readers()]
    for extra in EXTRAS:
        remedy = missing_extra_message(extra)
        checks.append(
            DoctorCheck("Extras", "note" if remedy else "ok", f"{extra} is missing" if remedy else extra, remedy or "")
        )
    if not any(check.state == "broken" for check in checks):  # finding the weights takes most of the package
        checks += _weights()
    existing = next(path for path in (Path(folder).resolve(), *Path(folder).resolve().parents) if path.exists())
    free = shutil.disk_usage(existing).free / 1e9
    remedy = f"A standard study can take {STUDY_GB} GB. Put -o on a larger disk; `study --dry-run` gives the figure."
    little = free < STUDY_GB
    return [
        *checks,
        DoctorCheck("Disk", "note" if little else "ok", f"{free:,.0f} GB free in {existing}", remedy if little else ""),
    ]


def _devices() -> Iterator[DoctorCheck]:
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
        driver = shutil.which("nvidia-smi") and not subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode
        remedy = "Check CUDA_VISIBLE_DEVICES, and install the build of torch that pytorch.org names for your driver."
        without = "Without one, a study leaves out the arms that train networks. --preset quick is a trial of the GAN."
        yield DoctorCheck("Devices", "note", "torch sees no GPU", remedy if driver else without)


def _readers() -> Iterator[DoctorCheck]:
    for module, (package, purpose) in READERS.items():
        try:
            import_module(module)
            yield DoctorCheck("Readers", "ok", f"{package} {metadata.version(package)}: {purpose}")
        except (ImportError, OSError) as error:
            yield DoctorCheck(
                "Readers", "broken", f"{package}: {error}", f"Run: pip install --force-reinstall {package}"
            )


def _weights() -> Iterator[DoctorCheck]:
    from wsi_ipf.experiment.hub import WEIGHTS_DIR_VARIABLE, find_local_hub_file
    from wsi_ipf.pathology.recipe.settings import PRESETS, Recipe
    from wsi_ipf.pathology.study.weights import required_weight_files

    for preset in PRESETS:
        missing = [
            file[0] for file in required_weight_files(Recipe.load(preset, None)) if not find_local_hub_file(*file)
        ]
        remedy = (
            f"They download on first use. Without internet, run `wsi-ipf weights fetch --preset {preset} -o DIR` "
            f"elsewhere, copy DIR here, and set {WEIGHTS_DIR_VARIABLE} to it."
        )
        text = f"{preset}: " + (f"lacks {', '.join(missing)}" if missing else "all here")
        yield DoctorCheck("Weights", "note" if missing else "ok", text, remedy if missing else "")
