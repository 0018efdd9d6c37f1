"""Small CT scans and DICOM series with known contents."""

from dataclasses import replace

import numpy as np
import pydicom
from pydicom.dataset import Dataset, FileMetaDataset

from wsi_ipf.ct.phantoms import Phantom

SERIES_UID, PATIENT_NAME = "1.2.826.0.1.3680043.8.498.77", "Secret^Patient"


def small_scan(slices):
    scan = Phantom(1).to_scan("smooth")
    return replace(scan, hu=scan.hu[8 : 8 + slices, ::3, ::3].copy(), spacing=scan.spacing * (1, 3, 3))


def assert_same_scan(found, scan):
    np.testing.assert_array_equal(found.hu, scan.hu)
    for name in ("spacing", "origin", "direction"):
        np.testing.assert_allclose(getattr(found, name), getattr(scan, name), atol=1e-4)


def write_dicom_series(folder, scan, change=lambda number, image: None, signs=(1, 1)):
    """Neither file names nor instance numbers give the order. `signs` turn the rows and columns round."""
    folder.mkdir(parents=True, exist_ok=True)
    corner = [(size - 1) * (sign < 0) for size, sign in zip(scan.hu.shape[1:], signs[::-1], strict=True)]
    for number, name in enumerate(np.random.default_rng(0).permutation(len(scan.hu))):
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
        image.SOPClassUID, image.SeriesInstanceUID = pydicom.uid.CTImageStorage, SERIES_UID
        image.Modality, image.ImageType = "CT", ["ORIGINAL", "PRIMARY", "AXIAL"]
        image.PatientName, image.PatientID, image.InstanceNumber = PATIENT_NAME, PATIENT_NAME, int(name)
        image.ImageOrientationPatient = [signs[0], 0, 0, 0, signs[1], 0]
        image.ImagePositionPatient = scan.index_to_lps([number, *corner]).round(4).tolist()
        image.PixelSpacing, image.SliceThickness = scan.spacing[1:].round(4).tolist(), scan.spacing[0]
        image.RescaleSlope, image.RescaleIntercept = 1, -1024
        image.set_pixel_data((scan.hu[number, :: signs[1], :: signs[0]] + 1024).astype(np.int16), "MONOCHROME2", 16)
        change(number, image)
        image.save_as(folder / f"{name}.dcm", enforce_file_format=True)
    return folder
