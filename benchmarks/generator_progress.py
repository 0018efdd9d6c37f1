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


def read_sample_grid(path: Path, side: int) -> np.ndarray:
    """Split a grid of samples into its patches, N x side x side x 3."""
    grid = np.asarray(Image.open(path))
    cells = grid.reshape(len(grid) // side, side, -1, side, 3).swapaxes(1, 2)
    return cells.reshape(-1, side, side, 3)


def main() -> None:
    """Print the kernel distances of each class and generator."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("generators", type=Path, nargs="+")
    options = parser.parse_args()

    backbone = find_audit_encoder()
    view = Store.open(options.store).view()
    generators = [TrainedGenerator.open(path) for path in options.generators]
    side = generators[0].settings.resolution
    input_px = audit_input_px(side)
    encoder = Encoder(replace(backbone.settings.encoder, size=input_px), backbone.weights)

    def encode(patches: np.ndarray) -> torch.Tensor:
        images = np.stack([resize_pixels(patch, input_px, input_px) for patch in patches])
        return predict_outputs(encoder, torch.from_numpy(images).permute(0, 3, 1, 2)).double()

    for class_index, trained_class in enumerate(generators[0].classes):
        class_view = view.where(lambda entry, label=trained_class.label: entry.label == label)
        real = encode(class_view.sample_balanced(REAL_PATCHES).load(side))
        for folder in options.generators:
            distances = []
            for path in sorted(folder.glob(f"samples/{class_index}-*.png"))[1::2]:
                synthetic = encode(read_sample_grid(path, side))
                distances.append(round(kernel_distance(real, synthetic), 1))
            print(f"{trained_class.label}, {folder.name}, after each fifth: {distances}", flush=True)


if __name__ == "__main__":
    main()
