"""Small CT scans and DICOM series with known contents. Those that are cached are shared, and must not be altered."""

from dataclasses import replace
from functools import cache

import numpy as np
import pydicom
from pydicom.dataset import Dataset, FileMetaDataset

from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.phantoms import Phantom
from wsi_ipf.ct.scans.reader import read_scan

SERIES_UID = "1.2.826.0.1.3680043.8.498.77"
PATIENT_NAME = "Secret^Patient"


def subsample(scan, key):
    """Return the voxels that three slices select, with the spacing that their steps give."""
    steps = [axis.step or 1 for axis in key]
    return replace(scan, hu=scan.hu[key].copy(), spacing=scan.spacing * steps)


@cache
def _healthy_scan():
    return Phantom(1).to_scan("smooth")


def small_scan(slices):
    """Return so many slices of a healthy phantom, at a third of its resolution."""
    return subsample(_healthy_scan(), np.s_[8 : 8 + slices, ::3, ::3])


@cache
def coarse_phantom():
    """Return the scan of a healthy phantom at half its resolution, and its true lungs."""
    phantom = Phantom(4)
    every_other_pixel = np.s_[:, ::2, ::2]
    return subsample(phantom.to_scan("smooth"), every_other_pixel), phantom.lungs[every_other_pixel]


@cache
def fibrotic_phantom():
    """Return a phantom with dense basal fibrosis, and its scan."""
    phantom = Phantom(1)
    phantom.add_fibrosis("dense fibrosis", below_mm=50, depth_mm=14)
    return phantom, phantom.to_scan("sharp")


@cache
def real_chest(shared_data):
    """Return the Chest Imaging Platform's low-resolution scan of a whole chest, and the lungs found in it."""
    scan = read_scan(shared_data / "ct/cip/ct-64.nrrd")
    return scan, find_lungs(scan)


def grid_mm(scan):
    """Return each voxel's z, y and x in mm from the first voxel, shaped to broadcast over the scan."""
    axes = [np.arange(count) * step for count, step in zip(scan.hu.shape, scan.spacing, strict=True)]
    return np.ix_(*axes)


def assert_same_scan(actual, expected):
    np.testing.assert_array_equal(actual.hu, expected.hu)
    for name in ("spacing", "origin", "direction"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-4)


def assert_same_geometry_as_itk(scan, image):
    """Check that a voxel lies where a SimpleITK image in LPS order has it."""
    expected = image.TransformIndexToPhysicalPoint((3, 5, 7))
    np.testing.assert_allclose(scan.index_to_lps([7, 5, 3]), expected, atol=1e-3)


def write_dicom_series(folder, scan, change=lambda index, image: None, signs=(1, 1)):
    """Write a scan as a DICOM series, in which neither file names nor instance numbers give the order.

    Args:
        folder: The folder to write, which is also returned.
        scan: The scan to write.
        change: Called with each slice's index and dataset, before it is saved.
        signs: The directions of x and y in the files. -1 reverses an axis, as another patient position does.
    """
    folder.mkdir(parents=True, exist_ok=True)
    x_sign, y_sign = signs
    first_row = 0 if y_sign > 0 else scan.hu.shape[1] - 1
    first_column = 0 if x_sign > 0 else scan.hu.shape[2] - 1
    for index, instance_number in enumerate(np.random.default_rng(0).permutation(len(scan.hu))):
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
        image.SOPClassUID = pydicom.uid.CTImageStorage
        image.SeriesInstanceUID = SERIES_UID
        image.Modality = "CT"
        image.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL"]
        image.PatientName = PATIENT_NAME
        image.PatientID = PATIENT_NAME
        image.InstanceNumber = int(instance_number)
        image.ImageOrientationPatient = [x_sign, 0, 0, 0, y_sign, 0]
        image.ImagePositionPatient = scan.index_to_lps([index, first_row, first_column]).round(4).tolist()
        image.PixelSpacing = scan.spacing[1:].round(4).tolist()
        image.SliceThickness = scan.spacing[0]
        image.RescaleSlope = 1
        image.RescaleIntercept = -1024
        pixels = scan.hu[index, ::y_sign, ::x_sign] + 1024
        image.set_pixel_data(pixels.astype(np.int16), "MONOCHROME2", 16)
        change(index, image)
        image.save_as(folder / f"{instance_number}.dcm", enforce_file_format=True)
    return folder


def set_tag(tag, value_of):
    """Return a `change` for `write_dicom_series` that sets a tag to `value_of(index)` in every slice."""
    return lambda index, image: setattr(image, tag, value_of(index))


def compress_with_rle(index, image):
    """Compress a slice losslessly, as a `change` for `write_dicom_series`."""
    image.compress(pydicom.uid.RLELossless)
