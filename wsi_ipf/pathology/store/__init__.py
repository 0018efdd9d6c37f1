"""Patch stores, real or synthetic: an index over immutable zarr parts."""

from wsi_ipf.pathology.store.index import Entry
from wsi_ipf.pathology.store.views import Store, View

__all__ = ["Entry", "Store", "View"]
