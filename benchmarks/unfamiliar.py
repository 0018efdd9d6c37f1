"""Whether another stain is told from other tissue: python -m benchmarks.unfamiliar DATA FOLDER [--draws N]

DATA is the folder of test data. Each draw takes one of the two sections of 12 + 12 lung cases as the training cohort,
and measures both sections of the other cases, the colon cases, and a slide of skin in pieces of nine patches.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import wsi_ipf
from classify.backbones import Encoder
from wsi_ipf.pathology.classifiers import features
from wsi_ipf.pathology.classifiers.finetune import classifier_backbone
from wsi_ipf.pathology.classifiers.references import OutOfDistributionCheck, fit_references
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.store import View
from wsi_ipf.workflow.devices import ComputeConfig, default_device

CASES_PER_CLASS = 12
LUNG_PATCH_UM = 157  # 224 px of about 0.7 µm
SKIN_PATCHES = 9  # as many as a section of lung has

Case = tuple[Tensor, Tensor]  # the features and the colour moments of its patches


def encode(view: View) -> Case:
    """Return the default model's features of a view's patches, and their colour moments."""
    recipe = Recipe.load("standard", None)
    backbone = classifier_backbone(recipe.backbones[0], recipe)
    side = backbone.settings.encoder.size
    encoder = Encoder(backbone.settings.encoder, backbone.weights)
    return features.encode_with_colour(encoder, side, view, ComputeConfig.for_device(default_device(), side))


def encode_cohort(table: Path, store: Path) -> tuple[pd.DataFrame, Case]:
    """Return a table of ready-made patches in the order of its store, and what `encode` gives for them."""
    view = wsi_ipf.tile(table, store).store.view()
    rows = pd.read_csv(table)
    rows.index = [str((table.parent / path).resolve()) for path in rows["path"]]
    return rows.loc[[entry.path for entry in view.entries]].reset_index(drop=True), encode(view)


def split_cases(rows: pd.DataFrame, encoded: Case) -> list[Case]:
    """Return the encoded patches of each case that these rows list."""
    return [(encoded[0][list(patches.index)], encoded[1][list(patches.index)]) for _, patches in rows.groupby("case")]


def main() -> None:
    """Print the share of each kind of case that gets each warning."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--draws", type=int, default=10)
    options = parser.parse_args()

    lung, encoded_lung = encode_cohort(options.data / "lung/cohort.csv", options.folder / "lung")
    colon = split_cases(*encode_cohort(options.data / "colon/cohort.csv", options.folder / "colon"))
    slide = options.data / "slides/CMU-1-Small-Region.svs"
    encoded_skin = encode(wsi_ipf.tile(slide, options.folder / "skin", patch_um=LUNG_PATCH_UM).store.view())
    skin = list(zip(*(rows.split(SKIN_PATCHES) for rows in encoded_skin), strict=True))

    print("| Trained on | New cases | Other tissue | Another stain |\n|---|---|---|---|")
    for section in ("a", "b"):
        distances = defaultdict(list)
        is_trained_section = lung["section"] == section
        for draw in range(options.draws):
            candidates = lung[is_trained_section].drop_duplicates("case")
            chosen = candidates.groupby("label").sample(CASES_PER_CLASS, random_state=draw)
            is_training = lung["case"].isin(chosen["case"])
            training = lung[is_training & is_trained_section]
            bags, colours = zip(*split_cases(training, encoded_lung), strict=True)
            classes = torch.from_numpy(pd.factorize(training.groupby("case")["label"].first())[0])
            check = OutOfDistributionCheck.from_references(fit_references(bags, classes, colours))
            new_cases = {
                "lung, the same stain": split_cases(lung[~is_training & is_trained_section], encoded_lung),
                "lung, the other stain": split_cases(lung[~is_training & ~is_trained_section], encoded_lung),
                "colon": colon,
                "skin": skin,
            }
            for name, cases in new_cases.items():
                distances[name] += [check.measure(*case) for case in cases]
        for name, measured in distances.items():
            is_far, is_recoloured = np.array(measured).T > 1
            print(f"| section {section} | {name} | {is_far.mean():.0%} | {(is_recoloured & ~is_far).mean():.0%} |")


if __name__ == "__main__":
    main()
