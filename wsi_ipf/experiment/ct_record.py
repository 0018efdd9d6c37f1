"""The settings of a CT model, which lie outside `ct` because `export` reads them too."""

from collections.abc import Mapping
from typing import Any

from wsi_ipf.workflow.artifacts import Record


class CtModelSettings(Record):
    """The name of a CT model's method, and the settings with which it was trained."""

    method: str
    recipe: Mapping[str, Any]
