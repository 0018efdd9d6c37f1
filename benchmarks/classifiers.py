"""DenseNet-121 at 224 px, against a plain float32 loop that loads image files: python benchmarks/classifiers.py"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from torchvision import datasets, transforms

import wsi_ipf
from classify.backbones import Encoder, PatchClassifier
from classify.settings import EncoderSettings, FitSettings
from wsi_ipf.pathology.classifiers.features import describe
from wsi_ipf.pathology.classifiers.fitting import patch_fitter
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.store.batches import PatchBatches
from wsi_ipf.workflow.devices import Compute, default_device

DENSENET, BATCH = EncoderSettings("densenet121.tv_in1k", 224), 32
COMPUTE = Compute.on(default_device())
PATCHES = BATCH * (2 if COMPUTE.device.type == "cpu" else 64)

Passes = tuple[Callable[[], object], Callable[[], object]]  # one of training and one of scoring, over all patches


def ours(folder: Path) -> Passes:
    view, network = wsi_ipf.tile(folder, folder / "store").store.view(), PatchClassifier(Encoder(DENSENET))
    network.encoder.stain.jitter = Recipe().stain_jitter
    batches = PatchBatches(view, DENSENET.size, lambda entry: entry.name.endswith("1"), 0, COMPUTE)
    batches.classes = batches.classes.long()
    fitter = patch_fitter(network, lambda step: batches.draw(step, BATCH), FitSettings(), 10**6, 0, COMPUTE)
    return (
        lambda: [fitter.step() for _ in range(PATCHES // BATCH)][-1].item(),
        lambda: describe(network.encoder, DENSENET.size, view, COMPUTE, lambda done, total: None),
    )


def plain(folder: Path) -> Passes:
    flips = [transforms.RandomHorizontalFlip(), transforms.RandomVerticalFlip()]
    files = datasets.ImageFolder(folder, transforms.Compose([transforms.Resize(224), *flips, transforms.PILToTensor()]))
    loader = torch.utils.data.DataLoader(files, BATCH, shuffle=True)
    network = PatchClassifier(Encoder(DENSENET)).to(COMPUTE.device)
    optimiser = torch.optim.Adam(network.parameters(), 1e-4)

    def train() -> None:
        for images, classes in loader:
            loss = functional.cross_entropy(network.train()(images.to(COMPUTE.device)), classes.to(COMPUTE.device))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            loss.item()

    return train, torch.no_grad()(lambda: [network.eval()(images.to(COMPUTE.device)).cpu() for images, _ in loader])


def rate(one_pass: Callable[[], object]) -> float:
    one_pass()  # chooses kernels and fills caches
    started = time.perf_counter()
    one_pass()
    return PATCHES / (time.perf_counter() - started)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder, random = Path(temporary), np.random.default_rng(0)
        for number in range(PATCHES):
            (folder / str(number % 2)).mkdir(exist_ok=True)
            Image.fromarray(random.integers(256, size=(256, 256, 3), dtype=np.uint8)).save(
                folder / f"{number % 2}/{number}.png"
            )
        plain_rates = [rate(one_pass) for one_pass in plain(folder)]
        our_rates = [rate(one_pass) for one_pass in ours(folder)]
    print(f"{COMPUTE.device}, {COMPUTE.autocast or torch.float32}")
    for name, found, baseline in zip(("training", "scoring"), our_rates, plain_rates, strict=True):
        print(f"{name:8} {found:7.1f} patches/s, plain {baseline:7.1f}: {found / baseline:.2f}x")


if __name__ == "__main__":
    main()
