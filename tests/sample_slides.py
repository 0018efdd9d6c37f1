"""Write slides in each scanner's format, and read them back as the tiler would."""

import struct
from contextlib import contextmanager

import imagecodecs
import numpy as np
import tifffile
import zarr
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate
from sample_data import area_average, psnr, tissue_on_glass

import wsi_ipf
from wsi_ipf.pathology.slides.canvas import SlideCanvas
from wsi_ipf.pathology.slides.formats import open_slide

RGB_TILES = {"tile": (128, 128), "photometric": "rgb", "metadata": None}  # options for tifffile
CZI_BGR24 = 3
CZI_BGR48 = 4
CZI_JPEG_XR = 4


# Pixels.


def tissue_section(width=640, height=512, seed=0):
    """Draw tissue within a border of glass."""
    return tissue_on_glass(width, height, (32, 32, width - 64, height - 64), seed, grain=12)


def downsample_image(pixels, factor):
    """Average squares of `factor` pixels, dropping the rows and columns that are left over."""
    rows, columns = (side // factor for side in pixels.shape[:2])
    return area_average(pixels[: rows * factor, : columns * factor], columns, rows)


def pad_to_multiple(pixels, step):
    """Pad an image with white at its right and bottom, until both sides are multiples of `step`."""
    return np.pad(pixels, ((0, -pixels.shape[0] % step), (0, -pixels.shape[1] % step), (0, 0)), constant_values=255)


def tile_corners(pixels, side):
    """Return the (top, left) of each tile of an image, row by row."""
    rows, columns = pixels.shape[:2]
    return [(top, left) for top in range(0, rows, side) for left in range(0, columns, side)]


def split_into_tiles(pixels, side=128):
    """Return an image's tiles row by row, padded with white."""
    padded = pad_to_multiple(pixels, side)
    return [np.ascontiguousarray(padded[y : y + side, x : x + side]) for y, x in tile_corners(padded, side)]


def encode_jpeg(pixels, **options):
    """Return a JPEG stream of quality 95."""
    return bytes(imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), level=95, **options))


# Reading.


def read_whole_slide(path, downsample=1, **options):
    """Return the whole slide, or the scene that `options` choose, as the tiler would see it."""
    with open_slide(path, **options) as slide:
        assert slide.unusable_reason is None, slide.unusable_reason
        (bounds,) = slide.image_bounds
        canvas = SlideCanvas(slide, downsample)
        return canvas.read_region(*(int(value // downsample) for value in bounds))


def assert_reads_as(path, expected, min_psnr=33):
    """Assert that a slide shows the expected pixels, both at full resolution and at a quarter of it."""
    for downsample in (1, 4):
        assert psnr(read_whole_slide(path, downsample), downsample_image(expected, downsample)) > min_psnr, downsample


def tile_into_patches(path, folder, **settings):
    """Tile a slide into a store in `folder`, and return its patches by their cells' (x, y, size)."""
    view = wsi_ipf.tile(path, folder / "store", **settings).store.view()
    return {(row.x, row.y, row.size): patch for row, patch in zip(view.rows(), view.patches(), strict=True)}


# TIFF and OME-Zarr.


def write_pyramid(path, levels, encode=None, **options):
    """Write a TIFF whose coarser levels are SubIFDs. `encode`, if given, turns a level into its encoded tiles."""
    with tifffile.TiffWriter(path) as file:
        for index, level in enumerate(levels):
            role = {"subfiletype": 1} if index else {"subifds": len(levels) - 1}
            data = {"data": iter(encode(level)), "shape": level.shape, "dtype": "u1"} if encode else {"data": level}
            file.write(**data, **role, **RGB_TILES | options)
    return path


def overwrite_tiff_tag(path, name, value):
    """Change a tag of a TIFF's first page in place."""
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags[name].overwrite(value)
    return path


def write_aperio_pyramid(path, pixels, mpp):
    """Write an SVS file in Aperio's order: level 0, a thumbnail in strips, and a level at downsample 4."""
    options = {"compression": "jpeg", "description": f"Aperio Image\r\n|MPP = {mpp}", "metadata": None}
    with tifffile.TiffWriter(path) as file:
        for factor, tile in ((1, (240, 240)), (16, None), (4, (240, 240))):
            file.write(downsample_image(pixels, factor), tile=tile, **options)
    return path


def write_scn(path, pixels, mpp, corner):
    """Write a Leica slide, which OpenSlide places at `corner` of a larger glass and gives bounds."""
    height, width = pixels.shape[:2]
    nm = round(mpp * 1000)
    levels = [pixels, downsample_image(pixels, 4)]
    dimensions = "".join(
        f'<dimension sizeX="{level.shape[1]}" sizeY="{level.shape[0]}" r="{index}" ifd="{index}"/>'
        for index, level in enumerate(levels)
    )
    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{(corner[0] + width + 400) * nm}" sizeY="{(corner[1] + height + 400) * nm}"><image>'
        f'<pixels sizeX="{width}" sizeY="{height}">{dimensions}</pixels>'
        f'<view sizeX="{width * nm}" sizeY="{height * nm}" offsetX="{corner[0] * nm}" offsetY="{corner[1] * nm}"/>'
        "<device model='drawn' version='1'/><creationDate>2020-01-01</creationDate><scanSettings>"
        "<objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>"
        "<numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource>"
        "</illuminationSettings></scanSettings></image></collection></scn>"
    )
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for level in levels:
            file.write(
                level, tile=(128, 128), description=xml, metadata=None, resolution=(1e4 / mpp,) * 2, resolutionunit=3
            )
    return path


def write_ome_tiff(path, images):
    """Write an OME-TIFF. Each of `images` is (name, pixels, mpp) or (name, pixels, mpp, the channel's fields)."""
    with tifffile.TiffWriter(path, ome=True) as file:
        for name, pixels, mpp, *channel in images:
            metadata = {"Name": name, "Channel": channel[0] if channel else {}}
            if mpp:
                metadata |= {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
            file.write(pixels, **RGB_TILES | {"metadata": metadata})
    return path


def write_bioformats2raw(path, images):
    """Write an OME-Zarr from `images` like `write_ome_tiff`'s. Only its OME-XML has the names and the channels."""
    root = zarr.open_group(path, mode="w", zarr_format=2)
    root.attrs["bioformats2raw.layout"] = 3
    xml = ""
    for number, (name, pixels, mpp, *channel) in enumerate(images):
        group = root.create_group(str(number))
        group.create_array("0", data=np.moveaxis(pixels, 2, 0)[None, :, None], chunks=(1, 3, 1, 1024, 1024))
        axes = [{"name": axis} | ({"unit": "micrometer"} if mpp and axis in "yx" else {}) for axis in "tczyx"]
        scale = {"type": "scale", "scale": [1, 1, 1, mpp or 1, mpp or 1]}
        group.attrs["multiscales"] = [{"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": [scale]}]}]
        fields = channel[0] if channel else {}
        attributes = " ".join(f'{key}="{value}"' for key, value in fields.items())
        size = f'SizeX="{pixels.shape[1]}" SizeY="{pixels.shape[0]}"'
        xml += f'<Image Name="{name}"><Pixels {size}><Channel {attributes}/></Pixels></Image>'
    root.create_group("OME")
    (path / "OME/METADATA.ome.xml").write_text(f"<OME>{xml}</OME>")
    return path


# DICOM.


def dicom_dataset(**fields):
    """Return a pydicom dataset with these fields."""
    dataset = Dataset()
    dataset.update(fields)
    return dataset


def write_dicom_slide(path, pixels, mpp, encode=encode_jpeg, **fields):
    """Write one level of a DICOM slide, in JPEG frames. `fields` replace the usual ones."""
    frames = [encode(tile) for tile in split_into_tiles(pixels)]
    pixel_measures = dicom_dataset(PixelSpacing=[f"{mpp / 1000:.8f}"] * 2)
    image = dicom_dataset(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID="2.25.7",
        ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        DimensionOrganizationType="TILED_FULL",
        TotalPixelMatrixRows=pixels.shape[0],
        TotalPixelMatrixColumns=pixels.shape[1],
        SharedFunctionalGroupsSequence=[dicom_dataset(PixelMeasuresSequence=[pixel_measures])],
        PhotometricInterpretation="YBR_FULL_422",
        NumberOfFrames=len(frames),
    )
    image.update({"Rows": 128, "Columns": 128, "SamplesPerPixel": 3, "PlanarConfiguration": 0})
    image.update({"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7, "PixelRepresentation": 0, **fields})
    image.add_new("PixelData", "OB", encapsulate(frames))
    image["PixelData"].is_undefined_length = True
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    image.save_as(path, enforce_file_format=True)
    return path


# CZI.


def write_czi(path, scenes, mpp, steps=(1, 2, 4), tile=192):
    """Write a CZI of JPEG XR sub-blocks, with a level for each downsample in `steps`.

    `scenes` maps each scene's number to its (x, y, pixels) in stage coordinates.
    """
    with _create_czi(path, _czi_scaling_xml(mpp)) as add_sub_block:
        for scene, (x, y, pixels) in scenes.items():
            for step in steps:
                level = downsample_image(pixels, step)
                for mosaic_index, (top, left) in enumerate(tile_corners(level, tile)):
                    block = np.ascontiguousarray(level[top : top + tile, left : left + tile])
                    rows, columns = block.shape[:2]
                    dimensions = {
                        b"X": (x + left * step, columns * step, columns),
                        b"Y": (y + top * step, rows * step, rows),
                        b"C": (0, 1, 1),
                        b"S": (scene, 1, 1),
                    }
                    if step == 1:
                        dimensions[b"M"] = (mosaic_index, 1, 1)
                    add_sub_block(_encode_jpeg_xr(block), dimensions, CZI_BGR24, CZI_JPEG_XR, is_reduced=step > 1)
    return path


def write_raw_czi(path, pixels, bits=None, display=None, channel="", other="", compression=0, mpp=1.0):
    """Write a CZI of one uncompressed sub-block, whatever `compression` claims.

    `display`, `channel` and `other` are XML: the display setting, the channel's fields, and any further metadata.
    """
    bit_count = f"<ComponentBitCount>{bits}</ComponentBitCount>" if bits else ""
    channels = f"<Dimensions><Channels><Channel>{channel}</Channel></Channels></Dimensions>"
    metadata = f"<Information><Image>{bit_count}{channels}</Image></Information>{_czi_scaling_xml(mpp)}{other}"
    if display is not None:
        metadata += f"<DisplaySetting><Channels><Channel>{display}</Channel></Channels></DisplaySetting>"
    rows, columns = pixels.shape[:2]
    dimensions = {b"X": (0, columns, columns), b"Y": (0, rows, rows), b"C": (0, 1, 1)}
    pixel_type = CZI_BGR24 if pixels.itemsize == 1 else CZI_BGR48
    with _create_czi(path, metadata) as add_sub_block:
        add_sub_block(pixels[..., ::-1].tobytes(), dimensions, pixel_type, compression)
    return path


@contextmanager
def _create_czi(path, metadata_xml):
    """Yield a function that adds a sub-block, whose `dimensions` map each axis to (start, size, stored size)."""
    entries = []
    with path.open("wb") as file:

        def write_segment(segment_id, body):
            position = file.tell()
            padded_size = len(body) + -len(body) % 32
            file.write(struct.pack("<16s2q", segment_id, padded_size, len(body)) + body.ljust(padded_size, b"\0"))
            return position

        def add_sub_block(data, dimensions, pixel_type, compression, is_reduced=False):
            pyramid_type = 2 if is_reduced else 0
            fields = (b"DV", pixel_type, file.tell(), 0, compression, pyramid_type, len(dimensions))
            entry = struct.pack("<2siqiiB5xi", *fields)
            entry += b"".join(struct.pack("<4sii4xi", axis, *extent) for axis, extent in dimensions.items())
            entries.append(entry)
            header = struct.pack("<8xq", len(data)) + entry
            write_segment(b"ZISRAWSUBBLOCK", header.ljust(256, b"\0") + data)

        write_segment(b"ZISRAWFILE", bytes(512))
        yield add_sub_block
        xml = f"<ImageDocument><Metadata>{metadata_xml}</Metadata></ImageDocument>".encode()
        metadata_position = write_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
        directory_position = write_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
        file.seek(32)  # the body of the first segment
        file.write(struct.pack("<i48xqq", 1, directory_position, metadata_position))


def _czi_scaling_xml(mpp):
    distances = "".join(f'<Distance Id="{axis}"><Value>{mpp / 1e6}</Value></Distance>' for axis in "XY")
    return f"<Scaling><Items>{distances}</Items></Scaling>"


def _encode_jpeg_xr(pixels):
    stream = bytes(imagecodecs.jpegxr_encode(pixels, level=0.95))
    # libCZI wants the pixel format's GUID to say BGR, which changes nothing in the stream.
    return stream.replace(b"\x8d\xc9\x0d", b"\x8d\xc9\x0c", 1)
