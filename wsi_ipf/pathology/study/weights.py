"""`weights fetch`: pretrained weights in a folder, for a machine without internet."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

from gan.families import FAMILIES
from wsi_ipf.core.digests import full_file_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import atomic_write
from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.experiment.backbones import backbone_hub_files
from wsi_ipf.experiment.hub import fetch_hub_file
from wsi_ipf.pathology.findings.request import DEFAULT_ENCODER
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.synthesis.audit.metrics import AUDIT_ENCODER


class FetchedWeights(NamedTuple):
    """The files of weights that are now in the folder, and a message for each that could not be fetched."""

    files: list[Path]
    failures: list[str]

    def __repr__(self) -> str:
        return f"FetchedWeights({pluralise(len(self.files), 'file')}, {pluralise(len(self.failures), 'failure')})"


def fetch_weights(
    output: Path | str,
    *,
    preset: str | None = None,
    config: Path | str | None = None,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> FetchedWeights:
    """Copy into a folder all the weights that a study or `findings` would download.

    To use the folder on a machine without internet, set the variable WSI_IPF_WEIGHTS to it.

    Args:
        output: The folder. Files that are there already are checked and kept.
        preset: The preset whose networks are needed.
        config: A TOML file of settings.
        reporter: Where progress is shown.
        **settings: Keys of the settings file. `backbones`, `encoder`, `generator` and `audit` choose networks.

    Returns:
        The `files` in the folder, and the `failures`.

    Raises:
        InputError: If a setting is invalid.
    """
    fetched = FetchedWeights(files=[], failures=[])
    for repository, name in required_weight_files(Recipe.load(preset, config, **settings)):
        target = Path(output) / repository / name
        try:
            with reporter.track(f"{repository}/{name}"):
                source = fetch_hub_file(repository, name)
                if not target.exists():
                    with atomic_write(target) as temporary:
                        shutil.copyfile(source, temporary)
                elif full_file_digest(target) != full_file_digest(source):
                    raise InputError(f"{target}: exists and differs from the hub's. Delete it, or choose another -o.")
            fetched.files.append(target)
        except InputError as error:
            fetched.failures.append(str(error))
    return fetched


def required_weight_files(recipe: Recipe) -> list[tuple[str, str]]:
    """Return the (repository, file name) of all weights that a study or `findings` would download."""
    names = recipe.network_names
    names += FAMILIES[recipe.generator.model].pretrained_networks(recipe.generator).values()
    if not recipe.encoder:
        names.append(DEFAULT_ENCODER)  # for the `findings` commands
    if recipe.audit:
        names.append(AUDIT_ENCODER)
    return list(dict.fromkeys(file for name in names for file in backbone_hub_files(name)))
