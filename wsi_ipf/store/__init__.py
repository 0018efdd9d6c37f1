"""Patch stores, real or synthetic: an index over immutable zarr parts."""

from wsi_ipf.store.index import Entry, Store
from wsi_ipf.store.views import View

__all__ = ["Entry", "Store", "View"]
