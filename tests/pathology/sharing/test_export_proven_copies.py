"""What an audit proved to copy patients does not leave the lab, and a generator's export carries its audits."""

import shutil
from itertools import cycle

import pytest
import torch
from sample_data import TINY_SETTINGS, write_patch_cohort

import wsi_ipf
from wsi_ipf.pathology.sharing.layouts import LAYOUTS
from wsi_ipf.pathology.synthesis.audit import metrics
from wsi_ipf.pathology.synthesis.verdicts import generator_verdict
from wsi_ipf.workflow.artifacts import Artifact

pytestmark = pytest.mark.usefixtures("small_audit_encoder")
REFUSAL = "found copies of patients' tissue"
SETTINGS = TINY_SETTINGS | {"generator": TINY_SETTINGS["generator"] | {"resolution": 32, "images": 16}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("copies")
    wsi_ipf.tile(write_patch_cohort(root / "patches"), root / "store", size=32)
    wsi_ipf.train_generator(root / "store", root / "generator", **SETTINGS)
    return root


@pytest.fixture
def generator(original, tmp_path):
    return shutil.copytree(original / "generator", tmp_path / "lab/generators/first")


@pytest.fixture
def memorise(original, monkeypatch):
    """Return a function after whose call every generator draws training patches, as if it had memorised them."""
    patches = cycle(torch.from_numpy(wsi_ipf.Store.open(original / "store").view().load()))

    def sample(network, count, *arguments, **options):
        yield torch.stack([next(patches) for _ in range(count)])

    return lambda: monkeypatch.setattr("gan.sampling.sample_images", sample)


@pytest.fixture
def copies(generator, memorise, tmp_path):
    memorise()
    return wsi_ipf.sample(generator, tmp_path / "lab/sets/copies", 8).path


def audit(store, original, **options):
    return wsi_ipf.audit_synthetic(store, original / "store", store.with_name(f"{store.name}-audit"), **options)


def move(folder, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return folder.rename(target)


def assert_refused(source, tmp_path, **options):
    with pytest.raises(wsi_ipf.InputError, match=REFUSAL):
        wsi_ipf.export(source, tmp_path / "sent", **options)
    assert not list(tmp_path.glob("sent*"))


@pytest.mark.slow
def test_a_set_of_copies_is_refused_in_every_form(copies, generator, original, run, tmp_path):
    before_the_audit = wsi_ipf.export(copies, tmp_path / "early")
    audit(copies, original)
    status, printed = run("export", copies, "-o", tmp_path / "early")
    assert status == 2
    assert "8 of the 8 patches copy a training patch" in printed
    for format in LAYOUTS:
        assert_refused(copies, tmp_path, format=format)
    assert_refused(wsi_ipf.tile(copies, tmp_path / "merged", size=32).store.path, tmp_path)
    tiled_again = wsi_ipf.tile(before_the_audit, tmp_path / "again", size=32).store.path
    audit(tiled_again, original)
    assert_refused(tiled_again, tmp_path)


@pytest.mark.slow
def test_a_generator_is_refused_after_its_sample_was_deleted(copies, generator, original, tmp_path):
    audit(copies, original)
    shutil.rmtree(copies)
    assert_refused(move(generator, tmp_path / "archive/moved"), tmp_path)


@pytest.mark.slow
def test_another_sample_of_a_generator_that_copies_needs_its_own_audit(generator, memorise, original, tmp_path):
    clean = wsi_ipf.sample(generator, tmp_path / "clean", 8, seed=1).path
    memorise()
    audit(wsi_ipf.sample(generator, tmp_path / "copies", 8).path, original)
    assert_refused(clean, tmp_path)
    audit(clean, original)
    assert wsi_ipf.export(clean, tmp_path / "sent").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("moved", ["generator", "sample", "both together"])
def test_a_generator_is_refused_though_folders_were_moved_before_the_audit(
    moved, copies, generator, original, tmp_path
):
    if moved == "generator":
        generator = move(generator, tmp_path / "archive/generator")
    elif moved == "sample":
        copies = move(copies, tmp_path / "archive/copies")
    else:
        lab = move(tmp_path / "lab", tmp_path / "archive")
        generator = lab / "generators/first"
        copies = lab / "sets/copies"
    audit(copies, original)
    assert_refused(generator, tmp_path)


@pytest.mark.slow
def test_a_set_that_was_only_compared_is_refused_too(generator, memorise, original, tmp_path):
    clean = wsi_ipf.sample(generator, tmp_path / "clean", 8, seed=1).path
    memorise()
    copies = wsi_ipf.sample(generator, tmp_path / "copies", 8).path
    audit(clean, original, compare=copies)
    assert_refused(copies, tmp_path)


@pytest.mark.slow
def test_a_studys_generators_are_refused(original, memorise, tmp_path):
    memorise()
    brief = {"folds": 2, "arms": ["gan"], "audit": True, "tiling": {"size": 32}, "finetune": {"min_steps": 1}}
    wsi_ipf.run_study(write_patch_cohort(tmp_path / "patches", patches=8), tmp_path / "study", **SETTINGS | brief)
    (generator,) = tmp_path.glob("study/work/all-cases/generator*")
    assert_refused(shutil.copytree(generator, tmp_path / "elsewhere/generator"), tmp_path)


@pytest.mark.slow
def test_the_generator_of_another_label_is_not_blamed(original, memorise, tmp_path):
    generators = [
        wsi_ipf.train_generator(original / "store", tmp_path / label, label=label, **SETTINGS).path
        for label in ("IPF", "NSIP")
    ]
    memorise()
    audit(wsi_ipf.sample(generators[0], tmp_path / "copies", 8).path, original)
    assert_refused(generators[0], tmp_path)
    assert "not audited" in (wsi_ipf.export(generators[1], tmp_path / "sent") / "datasheet.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("message", ["failed an audit", "passed an audit"])
def test_a_generators_export_carries_its_audits_and_no_path(message, generator, original, monkeypatch, tmp_path):
    if message == "passed an audit":
        monkeypatch.setattr(metrics, "_precision_recall_failures", lambda *arguments: [])
        monkeypatch.setattr(metrics, "_pattern_failures", lambda *arguments: [])
    sample = wsi_ipf.sample(generator, tmp_path / "sample", 8).path
    audit(sample, original)
    sent = wsi_ipf.export(generator, tmp_path / "away/sent")
    wsi_ipf.sample(sent, tmp_path / "tried", 1)
    assert message in (sent / "datasheet.html").read_text()
    assert generator_verdict(Artifact.open(sent)) == wsi_ipf.verdict_of(sample)
    files = [path for path in sent.rglob("*") if path.is_file()]
    assert [path.name for path in files if tmp_path.name.encode() in path.read_bytes()] == []


@pytest.mark.slow
def test_a_generator_of_format_1_gets_the_audit_of_the_sample_beside_it(released, tmp_path):
    wsi_ipf.audit_synthetic(released / "synthetic", released / "store", tmp_path / "audit")
    sent = wsi_ipf.export(released / "generator", tmp_path / "sent")
    assert "failed an audit" in (sent / "datasheet.html").read_text()
