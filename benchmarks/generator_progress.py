"""Kernel distance through training: python benchmarks/generator_progress.py STORE GENERATOR...

Each sample grid that training wrote is compared with the store's patches of its class, on the audit's features.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from classify.backbones import Encoder
from classify.training import predict_outputs
from gan.quality import kernel_distance
from wsi_ipf import Store
from wsi_ipf.pathology.slides.canvas import resize_pixels
from wsi_ipf.pathology.synthesis.audit.metrics import audit_input_px, find_audit_encoder
from wsi_ipf.pathology.synthesis.record import TrainedGenerator

REAL_PATCHES = 150


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("generators", type=Path, nargs="+")
    options, backbone = parser.parse_args(), find_audit_encoder()
    view, generators = Store.open(options.store).view(), [TrainedGenerator.open(path) for path in options.generators]
    side = generators[0].settings.resolution
    encoder = Encoder(replace(backbone.settings.encoder, size=audit_input_px(side)), backbone.weights)

    def features(patches: np.ndarray) -> torch.Tensor:
        images = np.stack([resize_pixels(patch, audit_input_px(side), audit_input_px(side)) for patch in patches])
        return predict_outputs(encoder, torch.from_numpy(images).permute(0, 3, 1, 2)).double()

    for number, learned in enumerate(generators[0].classes):
        own = view.where(lambda entry, label=learned.label: entry.label == label)
        real = features(own.sample_balanced(REAL_PATCHES).load(side))
        for folder in options.generators:
            distances = []
            for path in sorted(folder.glob(f"samples/{number}-*.png"))[1::2]:
                grid = np.asarray(Image.open(path))
                patches = grid.reshape(len(grid) // side, side, -1, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)
                distances.append(round(kernel_distance(real, features(patches)), 1))
            print(f"{learned.label}, {folder.name}, after each fifth: {distances}", flush=True)


if __name__ == "__main__":
    main()
