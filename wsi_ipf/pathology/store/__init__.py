"""Patch stores, real or synthetic: an index over immutable zarr parts."""

from wsi_ipf.pathology.store.index import Entry, Store
from wsi_ipf.pathology.store.views import View

__all__ = ["Entry", "Store", "View"]
