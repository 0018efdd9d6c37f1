"""Random bags of features, for the tests of classifiers."""

import torch


def gaussian_bags(classes, seed=0, patches=30, width=6):
    rng = torch.Generator().manual_seed(seed)
    mixing = torch.randn(width, width, generator=rng)
    centres = torch.randn(classes, width, generator=rng)
    labels = torch.arange(4 * classes) % classes
    return [torch.randn(patches, width, generator=rng) @ mixing + centres[label] for label in labels], labels
