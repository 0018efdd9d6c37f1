"""The settings of a CT model. They lie here, as `export` reads them too."""

from collections.abc import Mapping
from typing import Any

from wsi_ipf.workflow.artifacts import Record


class CtModelSettings(Record):
    method: str
    recipe: Mapping[str, Any]
