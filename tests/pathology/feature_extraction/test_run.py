"""The `features` command, and its files as other programs read them."""

import h5py
import numpy as np
import openslide
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from sample_data import stain_texture, tissue_on_glass, write_patch_cohort, write_slide_cohort, write_small_slide
from sample_slides import write_czi, write_scn
from torchvision import transforms

import wsi_ipf
from classify.backbones import Encoder
from classify.settings import EncoderSettings
from wsi_ipf.core.errors import Problem
from wsi_ipf.experiment.backbones import Backbone, BackboneSettings
from wsi_ipf.experiment.foundation_models import FOUNDATION_MODELS
from wsi_ipf.pathology.feature_extraction.run import ExtractedFeatures
from wsi_ipf.pathology.feature_extraction.writer import FeatureFileWriter

CELLS = {(x, y) for x in (64, 128, 192, 256) for y in (64, 128, 192)}  # of `small_slide`


@pytest.fixture
def extract(run, tiny_config, tmp_path):
    def call(*arguments, status=0):
        exit_status, output = run("features", *arguments, "-o", tmp_path / "out", "--config", tiny_config)
        assert exit_status == status, output
        return output

    return call


@pytest.mark.slow
def test_each_row_is_the_network_on_the_slide_at_its_coordinates(extract, tmp_path):
    torch.manual_seed(3)
    encoder = Encoder(EncoderSettings("test_resnet.r160_in1k", 16)).eval()
    save_file(encoder.backbone.state_dict(), tmp_path / "weights.safetensors")
    pixels = tissue_on_glass(512, 384, (64, 64, 384, 256), grain=24)
    slide = write_scn(tmp_path / "leica.scn", pixels, 7.7, corner=(300, 200))  # its scanned area begins there
    (tmp_path / "own.toml").write_text("input_px = 16")
    backbone = f"test_resnet.r160_in1k={tmp_path / 'weights.safetensors'}"
    wsi_ipf.extract_features(slide, tmp_path / "out", backbone=backbone, config=tmp_path / "own.toml")

    with h5py.File(tmp_path / "out/leica.h5") as file:
        features = file["features"][:]
        corners = file["coords"][:]
        attributes = dict(file["coords"].attrs)
    reader = openslide.OpenSlide(slide)
    side = attributes["patch_size_level0"]
    assert (attributes["level0_width"], attributes["level0_height"]) == reader.dimensions
    assert attributes["patch_size"] * attributes["level0_magnification"] / attributes["target_magnification"] == side
    assert side == 64
    patches = [
        reader.read_region(tuple(corner), 0, (side, side)).convert("RGB").resize((16, 16), Image.BOX)
        for corner in corners
    ]
    expected = encoder(torch.from_numpy(np.stack(patches)).permute(0, 3, 1, 2)).detach()
    assert torch.cdist(torch.from_numpy(features), expected).argmin(1).tolist() == list(range(24))
    assert abs(features - expected.numpy()).max() < 0.03 * expected.abs().max()


def test_stamps_layout_is_in_microns(extract, tmp_path):
    extract(write_small_slide(tmp_path / "a.svs"), "--format", "stamp")
    with h5py.File(tmp_path / "out/a.h5") as file:
        assert file["feats"].shape == (12, 96)
        assert set(map(tuple, np.rint(file["coords"][:] / 7.7))) == CELLS
        names = ("unit", "tile_size_um", "tile_size_px", "extractor", "feat_type")
        assert [file.attrs[name] for name in names] == ["um", 492.8, 16, "test_resnet", "tile"]


@pytest.mark.slow
def test_clams_layout_has_a_bare_tensor_beside_each_file_and_replaces_none(extract, tmp_path):
    arguments = (write_small_slide(tmp_path / "a.svs"), "--format", "clam")
    tensor = tmp_path / "out/pt_files/a.pt"
    for _ in range(2):  # the second time, as after a stop between the two files
        tensor.unlink(missing_ok=True)
        extract(*arguments)
        with h5py.File(tmp_path / "out/h5_files/a.h5") as file:
            assert set(map(tuple, file["coords"][:])) == CELLS
            np.testing.assert_array_equal(torch.load(tensor), file["features"][:])
    (tmp_path / "out/h5_files/a.h5").unlink()
    assert "a.pt is damaged, or was made from another slide" in extract(*arguments, status=2)


@pytest.mark.slow
@torch.no_grad()
def test_gigapath_sees_the_centre_of_a_tile_as_in_the_peers(tmp_path):
    arguments = {"img_size": 224, "patch_size": 16, "mlp_ratio": 5.33334, "embed_dim": 48, "depth": 1, "num_heads": 2}
    network = timm.create_model("vit_giant_patch14_dinov2", init_values=1.0, **arguments).eval()
    save_file(network.state_dict(), tmp_path / "weights.safetensors")
    slide = write_scn(tmp_path / "a.scn", tissue_on_glass(1024, 768, (256, 256, 512, 256), grain=24), 0.5, (0, 0))
    backbone = f"prov-gigapath={tmp_path / 'weights.safetensors'}"
    (tmp_path / "own.toml").write_text("backbone_arguments = {embed_dim = 48, depth = 1, num_heads = 2}")
    wsi_ipf.extract_features(slide, tmp_path / "out", backbone=backbone, config=tmp_path / "own.toml", patch_um=128)

    scaling = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    prepare = transforms.Compose([transforms.CenterCrop(224), transforms.ToTensor(), scaling])
    reader = openslide.OpenSlide(slide)
    with h5py.File(tmp_path / "out/a.h5") as file:
        tiles = [reader.read_region(tuple(corner), 0, (256, 256)).convert("RGB") for corner in file["coords"]]
        np.testing.assert_allclose(file["features"], network(torch.stack(list(map(prepare, tiles)))), atol=0.02)
        assert file["features"].attrs["encoder"] == "gigapath"
        assert file["coords"].attrs["patch_size"] == 256


@pytest.mark.parametrize(
    ("backbone", "layout", "patch_um", "name"),
    [
        ("virchow2", "stamp", 112, "virchow2-full"),
        ("virchow2-cls", "stamp", 112, "virchow2"),
        ("virchow2", "trident", 112, "virchow2"),
        ("uni2-h", "stamp", 128, "uni2"),
        ("prov-gigapath", "stamp", 128, "gigapath"),
        ("uni", "trident", 492.8, "uni-4x4-mean"),
    ],
)
def test_a_file_has_a_peers_name_only_for_that_peers_features(backbone, layout, patch_um, name):
    encoder = FOUNDATION_MODELS[backbone].encoder
    network = Backbone(BackboneSettings(name=backbone, encoder=encoder, weights="digest"), None)
    assert FeatureFileWriter(network, layout, "cpu", 0)._name_in_file(encoder.for_patches_of(patch_um)) == name


@pytest.mark.slow
def test_a_store_gives_what_its_slides_do(tiny_config, tmp_path):
    table = write_slide_cohort(tmp_path, 2)
    features_by_source = []
    for index, source in enumerate((table, wsi_ipf.tile(table, tmp_path / "store").store.path)):
        files = wsi_ipf.extract_features(source, tmp_path / f"out{index}", config=tiny_config).files
        features_by_source.append([h5py.File(path)["features"][:] for path in files])
    np.testing.assert_array_equal(*features_by_source)


@pytest.mark.slow
def test_a_rerun_keeps_its_files_and_replaces_none(extract, tmp_path):
    slide = write_small_slide(tmp_path / "a.svs")
    extract(slide)
    written = (tmp_path / "out/a.h5").stat().st_mtime_ns
    extract(slide, write_small_slide(tmp_path / "b.svs", 1))
    assert "other settings" in extract(slide, "--format", "stamp", status=2)
    assert "another slide" in extract(write_small_slide(tmp_path / "other/a.svs", 2), status=2)
    assert (tmp_path / "out/a.h5").stat().st_mtime_ns == written
    assert sorted(path.name for path in (tmp_path / "out").glob("*.h5")) == ["a.h5", "b.h5"]


@pytest.mark.slow
def test_a_file_is_not_taken_for_that_of_another_czi_colour(tiny_config, tmp_path):
    slide = write_czi(tmp_path / "a.czi", {0: (0, 0, stain_texture(256, 256))}, 7.7)
    wsi_ipf.extract_features(slide, tmp_path / "out", config=tiny_config)
    with pytest.raises(wsi_ipf.InputError, match="other settings"):
        wsi_ipf.extract_features(slide, tmp_path / "out", config=tiny_config, czi_colour="stored")


@pytest.mark.slow
def test_a_bad_slide_is_named_and_the_others_are_written(extract, tmp_path):
    write_small_slide(tmp_path / "slides/one/HE.svs", 0)
    write_small_slide(tmp_path / "slides/two/HE.svs", 1)
    write_small_slide(tmp_path / "slides/glass.svs", colour=(255, 255, 255))
    (tmp_path / "slides/broken.svs").write_bytes(b"II*\0")
    output = extract(tmp_path / "slides", "--min-tissue", "0.5", status=1)
    assert "broken.svs" in output, output
    assert {"one-HE.h5", "two-HE.h5"} <= {path.name for path in (tmp_path / "out").iterdir()}
    assert not (tmp_path / "out/.patches").exists()


@pytest.mark.slow
def test_ready_made_patches_give_a_file_a_case_and_no_invented_scale(extract, tmp_path):
    table = write_patch_cohort(tmp_path / "patches", 2)
    assert "no pixel size" in extract(table, "--format", "stamp", status=1)
    extract(table)
    with h5py.File(tmp_path / "out/p1.h5") as file:
        assert file["features"].shape == (4, 96)
        assert "level0_magnification" not in file["coords"].attrs


def test_the_result_is_a_pair_of_files_and_messages_and_prints_as_a_summary(tmp_path):
    problem = Problem("b.svs", "is damaged", "replace it")
    extracted = ExtractedFeatures.from_problems([tmp_path / "a.h5"], [problem])
    files, failures = extracted
    assert files == [tmp_path / "a.h5"]
    assert failures == ["b.svs: is damaged; replace it"]
    assert extracted.problems == [problem]
    assert repr(extracted) == "ExtractedFeatures(1 file, 1 failure)"
