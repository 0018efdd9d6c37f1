"""Slides as other programs write them, and what the readers make of them."""

import struct

import imagecodecs
import numpy as np
import tifffile
import zarr
from made import area_average, on_glass
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

from wsi_ipf.pathology.slides.canvas import Canvas
from wsi_ipf.pathology.slides.formats import open_slide

RGB_TILES = {"tile": (128, 128), "photometric": "rgb", "metadata": None}


def section(width=640, height=512, seed=0):
    """Tissue within a border of glass."""
    return on_glass(width, height, (32, 32, width - 64, height - 64), seed, grain=12)


def reduced(pixels, factor):
    rows, columns = (side // factor for side in pixels.shape[:2])
    return area_average(pixels[: rows * factor, : columns * factor], columns, rows)


def filled_out(pixels, step):
    return np.pad(pixels, ((0, -pixels.shape[0] % step), (0, -pixels.shape[1] % step), (0, 0)), constant_values=255)


def tiles_of(pixels, side=128):
    whole = filled_out(pixels, side)
    corners = np.mgrid[0 : whole.shape[0] : side, 0 : whole.shape[1] : side].reshape(2, -1).T
    return [np.ascontiguousarray(whole[y : y + side, x : x + side]) for y, x in corners]


def jpeg(pixels, **options):
    return bytes(imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), level=95, **options))


def seen(path, downsample=1, **options):
    """The whole slide, or the chosen scene, as the tiler would see it."""
    with open_slide(path, **options) as slide:
        assert slide.unusable is None, slide.unusable
        (image,) = slide.images
        return Canvas(slide, downsample).read(*(int(value // downsample) for value in image))


def write_pyramid(path, levels, encode=None, **options):
    """Levels in SubIFDs. `encode` turns a level into its encoded tiles."""
    with tifffile.TiffWriter(path) as file:
        for number, level in enumerate(levels):
            place = {"subfiletype": 1} if number else {"subifds": len(levels) - 1}
            data = {"data": iter(encode(level)), "shape": level.shape, "dtype": "u1"} if encode else {"data": level}
            file.write(**data, **place, **RGB_TILES | options)
    return path


def write_ome_tiff(path, images):
    """`images` are (name, pixels, microns per pixel) and, optionally, the channel's fields."""
    with tifffile.TiffWriter(path, ome=True) as file:
        for name, pixels, mpp, *channel in images:
            metadata = {"Name": name} | ({"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {})
            file.write(pixels, **RGB_TILES | {"metadata": metadata | {"Channel": channel[0] if channel else {}}})
    return path


def write_bioformats2raw(path, images):
    """As `write_ome_tiff`. Only the OME-XML has the names and the channels."""
    root, xml = zarr.open_group(path, mode="w", zarr_format=2), ""
    root.attrs["bioformats2raw.layout"] = 3
    for number, (name, pixels, mpp, *channel) in enumerate(images):
        group = root.create_group(str(number))
        group.create_array("0", data=np.moveaxis(pixels, 2, 0)[None, :, None], chunks=(1, 3, 1, 1024, 1024))
        axes = [{"name": axis} | ({"unit": "micrometer"} if mpp and axis in "yx" else {}) for axis in "tczyx"]
        scale = {"type": "scale", "scale": [1, 1, 1, mpp or 1, mpp or 1]}
        group.attrs["multiscales"] = [{"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": [scale]}]}]
        fields = " ".join(f'{key}="{value}"' for key, value in (channel[0] if channel else {}).items())
        size = f'SizeX="{pixels.shape[1]}" SizeY="{pixels.shape[0]}"'
        xml += f'<Image Name="{name}"><Pixels {size}><Channel {fields}/></Pixels></Image>'
    root.create_group("OME")
    (path / "OME/METADATA.ome.xml").write_text(f"<OME>{xml}</OME>")
    return path


def write_raw_czi(path, pixels, bits=None, display=None, channel="", other="", compression=0, mpp=1.0):
    """One uncompressed block, whatever `compression` claims. `display`, `channel` and `other` are XML."""
    rows, columns = pixels.shape[:2]
    axes = {b"X": columns, b"Y": rows, b"C": 1}
    count = f"<ComponentBitCount>{bits}</ComponentBitCount>" if bits else ""
    if display is not None:
        other += f"<DisplaySetting><Channels><Channel>{display}</Channel></Channels></DisplaySetting>"
    scale = "".join(f'<Distance Id="{axis}"><Value>{mpp / 1e6}</Value></Distance>' for axis in "XY")
    xml = (
        f"<ImageDocument><Metadata><Information><Image>{count}<Dimensions><Channels><Channel>{channel}</Channel>"
        f"</Channels></Dimensions></Image></Information><Scaling><Items>{scale}</Items></Scaling>{other}"
        "</Metadata></ImageDocument>"
    ).encode()
    with path.open("wb") as file:

        def segment(kind, body):
            position, room = file.tell(), len(body) + -len(body) % 32
            file.write(struct.pack("<16s2q", kind, room, len(body)) + body.ljust(room, b"\0"))
            return position

        segment(b"ZISRAWFILE", bytes(512))
        entry = b"DV" + struct.pack("<iqii6xi", 2 + pixels.itemsize, file.tell(), 0, compression, len(axes))
        entry += b"".join(struct.pack("<4sii4xi", name, 0, size, size) for name, size in axes.items())
        header = (struct.pack("<8xq", pixels.nbytes) + entry).ljust(256, b"\0")
        segment(b"ZISRAWSUBBLOCK", header + pixels[..., ::-1].tobytes())
        metadata = segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
        directory = segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", 1) + entry)
        file.seek(32)
        file.write(struct.pack("<i48xqq", 1, directory, metadata))
    return path


def item(**fields):
    dataset = Dataset()
    dataset.update(fields)
    return dataset


def write_dicom(path, pixels, mpp, encode=jpeg, **fields):
    """One level, in JPEG frames. `fields` replace the usual ones."""
    frames = [encode(tile) for tile in tiles_of(pixels)]
    image = item(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID="2.25.7",
        ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        DimensionOrganizationType="TILED_FULL",
        TotalPixelMatrixRows=pixels.shape[0],
        TotalPixelMatrixColumns=pixels.shape[1],
        SharedFunctionalGroupsSequence=[item(PixelMeasuresSequence=[item(PixelSpacing=[f"{mpp / 1000:.8f}"] * 2)])],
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
