"""Looking up a CT method by its name, or by a model that it fitted."""

from pathlib import Path
from typing import Any

from wsi_ipf.core.errors import InputError
from wsi_ipf.ct.base.method import CtMethod
from wsi_ipf.ct.base.records import CtModel
from wsi_ipf.experiment.leak_guard import unchecked_leak_caveats

METHOD_NAMES = ("texture", "patterns", "ila", "nodules")
CROPS_METHOD = "nodule-crops"  # what `ct nodules` does with a table of crops

AnyMethod = CtMethod[Any, Any]


def get_method_class(name: str) -> type[AnyMethod]:
    """Return the method of this name. Each is imported on demand, as their dependencies are slow to load."""
    if name == "texture":
        from wsi_ipf.ct.texture.method import TextureMethod

        return TextureMethod
    if name == "patterns":
        from wsi_ipf.ct.patterns.method import PatternsMethod

        return PatternsMethod
    if name == "ila":
        from wsi_ipf.ct.ila.method import IlaMethod

        return IlaMethod
    if name == "nodules":
        from wsi_ipf.ct.nodules.method import NodulesMethod

        return NodulesMethod
    if name == CROPS_METHOD:
        from wsi_ipf.ct.nodules.crops import NoduleCropsMethod

        return NoduleCropsMethod
    raise InputError(f"There is no CT method named {name}. Choose from {', '.join(METHOD_NAMES)}.")


def restore_method(model: CtModel) -> AnyMethod:
    """Return the method that fitted the model, with the recipe that it used."""
    method_class = get_method_class(model.settings.method)
    return method_class(model.settings.recipe)


def ct_model_caveats(model: CtModel) -> tuple[str, ...]:
    """Return the keys of a model's caveats, without duplicates."""
    from_settings = restore_method(model).caveat_keys  # version 0.1 did not record all of these in the manifest
    from_lineage = unchecked_leak_caveats(model.artifact.lineage, expects_fingerprints=False)
    return tuple(dict.fromkeys([*model.details.marks, *from_settings, *from_lineage]))


def open_ct_model(path: Path, method: str | None) -> CtModel:
    """Open a model's folder. If `method` is given, raise `InputError` unless the model belongs to `ct METHOD`."""
    model = CtModel.open(path)
    command = "nodules" if model.settings.method == CROPS_METHOD else model.settings.method
    if method and command != method:
        raise InputError(f"{path}: is a model of `ct {command}`, not of `ct {method}`. Use that command.")
    return model
