"""Readers for the annotations that pathologists draw, which give shapes in the level-0 pixels of the image."""

from wsi_ipf.pathology.slides.annotations.geometry import AnnotationFrame
from wsi_ipf.pathology.slides.annotations.readers import (
    ANNOTATION_SUFFIXES,
    read_annotations,
    read_embedded_roi,
    read_roi,
)

__all__ = ["ANNOTATION_SUFFIXES", "AnnotationFrame", "read_annotations", "read_embedded_roi", "read_roi"]
