"""Write slides in each scanner's format, and read them back as the tiler would."""

import struct

import imagecodecs
import numpy as np
import tifffile
import zarr
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate
from sample_data import area_average, tissue_on_glass

from wsi_ipf.pathology.slides.canvas import SlideCanvas
from wsi_ipf.pathology.slides.formats import open_slide

RGB_TILES = {"tile": (128, 128), "photometric": "rgb", "metadata": None}


def tissue_section(width=640, height=512, seed=0):
    """Tissue within a border of glass."""
    return tissue_on_glass(width, height, (32, 32, width - 64, height - 64), seed, grain=12)


def downsample_image(pixels, factor):
    rows, columns = (side // factor for side in pixels.shape[:2])
    return area_average(pixels[: rows * factor, : columns * factor], columns, rows)


def pad_to_multiple(pixels, step):
    return np.pad(pixels, ((0, -pixels.shape[0] % step), (0, -pixels.shape[1] % step), (0, 0)), constant_values=255)


def split_into_tiles(pixels, side=128):
    whole = pad_to_multiple(pixels, side)
    corners = np.mgrid[0 : whole.shape[0] : side, 0 : whole.shape[1] : side].reshape(2, -1).T
    return [np.ascontiguousarray(whole[y : y + side, x : x + side]) for y, x in corners]


def encode_jpeg(pixels, **options):
    return bytes(imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), level=95, **options))


def read_whole_slide(path, downsample=1, **options):
    """The whole slide, or the chosen scene, as the tiler would see it."""
    with open_slide(path, **options) as slide:
        assert slide.unusable_reason is None, slide.unusable_reason
        (image,) = slide.image_bounds
        return SlideCanvas(slide, downsample).read(*(int(value // downsample) for value in image))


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


def dicom_dataset(**fields):
    dataset = Dataset()
    dataset.update(fields)
    return dataset


def write_dicom_slide(path, pixels, mpp, encode=encode_jpeg, **fields):
    """One level, in JPEG frames. `fields` replace the usual ones."""
    frames = [encode(tile) for tile in split_into_tiles(pixels)]
    image = dicom_dataset(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID="2.25.7",
        ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        DimensionOrganizationType="TILED_FULL",
        TotalPixelMatrixRows=pixels.shape[0],
        TotalPixelMatrixColumns=pixels.shape[1],
        SharedFunctionalGroupsSequence=[
            dicom_dataset(PixelMeasuresSequence=[dicom_dataset(PixelSpacing=[f"{mpp / 1000:.8f}"] * 2)])
        ],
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


def write_czi(path, scenes, mpp, steps=(1, 2, 4), tile=192):
    """JPEG XR sub-blocks. `scenes` maps a number to (x, y, pixels) in stage coordinates."""
    entries = []
    with path.open("wb") as file:

        def segment(kind, body):
            position, room = file.tell(), len(body) + -len(body) % 32
            file.write(kind.ljust(16, b"\0") + struct.pack("<2q", room, len(body)) + body.ljust(room, b"\0"))
            return position

        segment(b"ZISRAWFILE", bytes(512))
        for scene, (x, y, pixels) in scenes.items():
            for step in steps:
                rows, columns = (side // step for side in pixels.shape[:2])
                level = area_average(pixels[: rows * step, : columns * step], columns, rows)
                for order, (top, left) in enumerate(np.mgrid[0:rows:tile, 0:columns:tile].reshape(2, -1).T):
                    block = np.ascontiguousarray(level[top : top + tile, left : left + tile])
                    height, width = block.shape[:2]
                    axes = {b"X": (x + left * step, width * step, width), b"Y": (y + top * step, height * step, height)}
                    axes |= {b"C": (0, 1, 1), b"S": (scene, 1, 1)} | ({b"M": (order, 1, 1)} if step == 1 else {})
                    entry = b"DV" + struct.pack("<iqiiB5xi", 3, file.tell(), 0, 4, 2 * (step > 1), len(axes))
                    entry += b"".join(struct.pack("<4sii4xi", name, *values) for name, values in axes.items())
                    entries.append(entry)
                    # libCZI wants the pixel format's GUID to say BGR, which changes nothing in the stream.
                    data = bytes(imagecodecs.jpegxr_encode(block, level=0.95)).replace(
                        b"\x8d\xc9\x0d", b"\x8d\xc9\x0c", 1
                    )
                    segment(b"ZISRAWSUBBLOCK", (struct.pack("<8xq", len(data)) + entry).ljust(256, b"\0") + data)
        scale = "".join(f'<Distance Id="{axis}"><Value>{mpp / 1e6}</Value></Distance>' for axis in "XY")
        xml = f"<ImageDocument><Metadata><Scaling><Items>{scale}</Items></Scaling></Metadata></ImageDocument>".encode()
        metadata = segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
        directory = segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
        file.seek(32)
        file.write(struct.pack("<i48xqq", 1, directory, metadata))
    return path


def write_scn(path, pixels, mpp, corner):
    """A Leica slide, which OpenSlide places at `corner` of a larger glass and gives bounds."""
    height, width = pixels.shape[:2]
    nm = round(mpp * 1000)
    levels = [pixels, area_average(pixels[: height // 4 * 4, : width // 4 * 4], width // 4, height // 4)]
    dimensions = "".join(
        f'<dimension sizeX="{level.shape[1]}" sizeY="{level.shape[0]}" r="{n}" ifd="{n}"/>'
        for n, level in enumerate(levels)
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
