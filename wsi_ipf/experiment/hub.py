"""Files of huggingface.co: from a folder that was carried here, from its cache, or downloaded."""

import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub import file_exists, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError

from wsi_ipf.core.errors import InputError
from wsi_ipf.experiment.foundation_models import SAFETENSORS_FILE, STATE_DICT_FILE, foundation_model_for_repository

HUB_PREFIX = "hf-hub:"
WEIGHTS_FILES = (SAFETENSORS_FILE, STATE_DICT_FILE)
WEIGHTS_DIR_VARIABLE = "WSI_IPF_WEIGHTS"


class WeightsError(InputError):
    """The error for pretrained weights that are not on this machine, and cannot be downloaded."""


def weights_file_name(repository: str) -> str:
    """Return the name of a repository's file of weights, preferring one that is on this machine already."""
    for name in WEIGHTS_FILES:
        if find_local_hub_file(repository, name):
            return name
    if foundation := foundation_model_for_repository(repository):
        return foundation.file
    if not repository.startswith("timm/"):  # timm's own all have safetensors
        with suppress(Exception):  # `fetch_hub_file` explains a hub that is out of reach
            if not file_exists(repository, SAFETENSORS_FILE) and file_exists(repository, STATE_DICT_FILE):
                return STATE_DICT_FILE
    return SAFETENSORS_FILE


def find_local_hub_file(repository: str, name: str) -> Path | None:
    """Return a repository's file from WSI_IPF_WEIGHTS or from the hub's cache, or None if it is in neither."""
    if weights_dir := os.environ.get(WEIGHTS_DIR_VARIABLE):
        fetched = Path(weights_dir) / repository / name
        if fetched.is_file():
            return fetched
    cached = try_to_load_from_cache(repository, name)
    return Path(cached) if isinstance(cached, str) else None


def fetch_hub_file(repository: str, name: str) -> Path:
    """Return a repository's file, downloading it if need be, or raise a `WeightsError` that says how to get it."""
    try:
        return find_local_hub_file(repository, name) or Path(hf_hub_download(repository, name))
    except Exception as error:  # the hub's errors depend on its version and on its HTTP library
        foundation = foundation_model_for_repository(repository)
        backbone = foundation.name if foundation else HUB_PREFIX + repository
        access = ""
        if isinstance(error, GatedRepoError) or (foundation and foundation.gated):
            access = (
                f"The model is gated: ask for access at https://huggingface.co/{repository}, wait until it is granted, "
                "and run `hf auth login` with that account. "
            )
        raise WeightsError(
            f"{name} of {repository} is not on this machine and could not be downloaded ({type(error).__name__}). "
            f"{access}If this machine has no internet, run `wsi-ipf weights fetch --backbones "
            f"{backbone} -o DIR` on one that has. "
            f"Copy DIR here, and set {WEIGHTS_DIR_VARIABLE} to it."
        ) from error
