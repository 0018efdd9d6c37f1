"""The `export` command: copy a store, a model or a generator for other people."""

from pathlib import Path

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.pathology.sharing.layouts import LAYOUTS
from wsi_ipf.pathology.sharing.patches import export_patches
from wsi_ipf.pathology.store import Store
from wsi_ipf.workflow.artifacts import Artifact


def export(
    store: Path | str,
    output: Path | str,
    *,
    format: str | None = None,
    statistics: bool = True,
    reporter: Reporter = SILENT,
) -> Path:
    """Export a store's patches, a model or a generator. Only an export of real patches names cases.

    Args:
        store: The folder of a store, a model or a generator.
        output: The folder to write.
        format: For a store, "png" (the default), "imagefolder" or "webdataset".
        statistics: Whether a model's copy keeps the class statistics by which it is pooled and marks unfamiliar tissue.
        reporter: Receives progress and messages for the user.

    Returns:
        For a store, the table that lists the patches. For a model or a generator, `output`.

    Raises:
        InputError: If the source is of another kind or is damaged, or if its copy could give a patient away.
    """
    source = Artifact.open(store)
    output = Path(output)
    if source.kind == "store":
        if (format or "png") not in LAYOUTS:
            raise InputError(f"--format is {format}. Choose from {', '.join(LAYOUTS)}.")
        return export_patches(Store.from_artifact(source), output, format or "png", reporter)

    # This imports torch, which an export of patches does not need.
    from wsi_ipf.pathology.sharing.models import MODEL_EXPORTS, export_model, plan_model_export

    if source.kind not in MODEL_EXPORTS:
        hint = f"Its model is {source.path / 'model'}." if source.kind.endswith("study") else "Check the path."
        raise InputError(
            f"{source.path}: is a folder of the kind '{source.kind}', not a store, a model or a generator. {hint}"
        )
    if format:
        raise InputError(f"{source.path}: is a {source.kind}, and --format is for patches. Leave it out.")
    copy = plan_model_export(source, statistics) if source.kind == "model" else MODEL_EXPORTS[source.kind](source)
    export_model(copy, output, reporter)
    return output
