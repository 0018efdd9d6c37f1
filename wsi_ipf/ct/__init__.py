"""The chest CT toolkit. Each `wsi-ipf ct` command is one of the functions that __init__.pyi lists."""

from typing import Any

import lazy_loader

from wsi_ipf.core.errors import require_extra

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    """Import a function on first use, after checking that the `ct` extra is installed."""
    if name in __all__:
        require_extra("ct")
    return _load(name)
