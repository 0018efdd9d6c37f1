"""export: a copy of a store, a model or a generator that is meant for other people."""

from pathlib import Path

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.pathology.sharing.layouts import LAYOUTS
from wsi_ipf.pathology.sharing.patches import export_patches
from wsi_ipf.pathology.store import Store
from wsi_ipf.workflow.artifacts import Artifact


def export(store: Path | str, output: Path | str, *, format: str | None = None, reporter: Reporter = SILENT) -> Path:
    """Export a store's patches, and return the table that lists them; or a model or generator, and return its folder.

    `format` is png (the default), imagefolder or webdataset. Only an export of real patches names cases.
    """
    source, output = Artifact.open(store), Path(output)
    if source.kind == "store":
        if (format or "png") not in LAYOUTS:
            raise InputError(f"--format is {format}. Choose from {', '.join(LAYOUTS)}.")
        return export_patches(Store.from_artifact(source), output, format or "png", reporter)

    from wsi_ipf.pathology.sharing.models import (
        MODEL_EXPORTS,
        export_model,  # patches need no torch
    )

    if source.kind not in MODEL_EXPORTS:
        hint = f"Its model is {source.path / 'model'}." if source.kind.endswith("study") else "Check the path."
        raise InputError(
            f"{source.path}: is a folder of the kind '{source.kind}', not a store, a model or a generator. {hint}"
        )
    if format:
        raise InputError(f"{source.path}: is a {source.kind}, and --format is for patches. Leave it out.")
    export_model(MODEL_EXPORTS[source.kind](source), output, reporter)
    return output
