"""Pretrained weights in a folder, to carry to a machine without internet."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

from gan.families import FAMILIES
from wsi_ipf.core.digests import whole_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import replacing
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.experiment.backbones import hub_files
from wsi_ipf.experiment.hub import from_hub
from wsi_ipf.pathology.findings.inputs import USUAL_ENCODER
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.synthesis.audit.measure import ENCODER


class Fetched(NamedTuple):
    files: list[Path]
    failures: list[str]


def needed_files(recipe: Recipe) -> list[tuple[str, str]]:
    names = recipe.network_names
    names += FAMILIES[recipe.generator.model].pretrained_networks(recipe.generator).values()
    if not recipe.encoder:
        names.append(USUAL_ENCODER)  # for the `findings` commands
    if recipe.audit:
        names.append(ENCODER)
    return list(dict.fromkeys(file for name in names for file in hub_files(name)))


def fetch_weights(
    output: Path | str,
    *,
    preset: str | None = None,
    config: Path | str | None = None,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> Fetched:
    """Add all that a study or `findings` would download. Set WSI_IPF_WEIGHTS to the folder to use it."""
    fetched = Fetched([], [])
    for repository, name in needed_files(Recipe.load(preset, config, **settings)):
        target = Path(output) / repository / name
        try:
            with reporter.working(f"{repository}/{name}"):
                source = from_hub(repository, name)
                if not target.exists():
                    with replacing(target) as temporary:
                        shutil.copyfile(source, temporary)
                elif whole_digest(target) != whole_digest(source):
                    raise InputError(f"{target}: exists and differs from the hub's. Delete it, or choose another -o.")
            fetched.files.append(target)
        except InputError as error:
            fetched.failures.append(str(error))
    return fetched
