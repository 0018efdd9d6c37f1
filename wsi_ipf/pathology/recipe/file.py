"""The settings as a commented TOML file."""

import json

from wsi_ipf.pathology.recipe.settings import Recipe

FITTING = {
    "epochs": "Passes over the patches; fixed beforehand, with no early stopping.",
    "min_steps": "At least this many steps, however few the patches.",
    "batch": "Examples in a step.",
    "learning_rate": "Adam's.",
    "betas": "Adam's.",
    "cosine_decay": "Warm up over a tenth of the steps, and fall to zero. If false, the rate is constant.",
}
COMMENTS = {
    "": {
        "preset": "quick, standard or paper. It supplies whatever this file leaves out.",
        "seed": "Decides the folds and all training.",
        "positive": "The label whose probability is given.",
        "negative": "With more than two labels, place each here or under exclude.",
        "exclude": "Labels to leave out.",
        "folds": "Stratified by case, unless the table has a fold column.",
        "site_folds": "Keep each site within one fold.",
        "repeats": "Fit every classifier this many times, on the same folds and synthetic patches.",
        "arms": "Of real, gan, real-long, colour, count, frozen, mil and pooled-gan (which leaks).",
        "comparison": "The primary comparison: case AUC of the first arm minus the second. Fix it before the study.",
        "backbones": "timm names, hf-hub: names or files of weights. The first is primary.",
        "backbone_arguments": "For timm.create_model, where a model's page asks for them: { init_values = 1e-5 }",
        "pretrained": "If false, backbones start from random weights.",
        "input_px": "Patches are resized to this for the backbone.",
        "normalisation": "none, macenko or reinhard. It becomes part of the model.",
        "stain_jitter": "In training, each stain's strength varies by up to this share.",
        "synthetic_per_class": "Patches drawn for pretraining.",
        "audit": "Check each fold's generators. Without it, the report draws no conclusion about the GAN.",
        "drawn": "Mark every result as coming from drawn slides.",
    },
    "tiling": {
        "patch_um": "Width of a patch in microns.",
        "patch_px": "Width in full-resolution pixels; replaces patch_um.",
        "size": "Stored width in pixels.",
        "min_tissue": "Least share of tissue in a patch.",
        "min_focus": "Patches with a lower focus score are dropped.",
        "overlap": "Share of its width by which a patch overlaps the next.",
        "roi_include": "Use only regions of these classes.",
        "czi_colour": "displayed: as ZEN shows a CZI, with its gamma. stored: as its camera wrote it.",
        "roi_exclude": "Cut out regions of these classes.",
    },
    "generator": {
        "model": "pggan, dcgan or stylegan. Each brings its own values for the lines that are commented out.",
        "resolution": "A power of two, at most the stored size.",
        "latent": "Random numbers behind a patch.",
        "max_channels": "Of any layer.",
        "channel_base": "A layer has channel_base / resolution channels.",
        "images": "Real images shown for each class.",
        "epochs": "Passes over the patches; replaces images.",
        "batch": "At full resolution.",
        "max_batch": "pggan doubles the batch at each coarser level, up to this.",
        "learning_rate": "Adam's.",
        "equalised": "Equalised learning rate. If false, learning_rate is that of ordinary weights.",
        "critic_pace": "The critic's learning rate, as a multiple of the generator's.",
        "betas": "Adam's.",
        "penalty": "Weight of pggan's gradient penalty, or of stylegan's R1.",
        "drift": "pggan: weight that keeps the critic's scores near zero.",
        "augment": "stylegan: chance of each differentiable augmentation.",
        "ema": "Decay of the running average of weights that is kept.",
    },
    "pretrain": FITTING,
    "finetune": FITTING,
    "mil": FITTING | {"epochs": "Passes over the cases."},
}


def commented(recipe: Recipe) -> str:
    """Every setting, with what it means."""
    values = recipe.model_dump(mode="json")
    usual = Recipe.load(recipe.preset, None, generator={"model": recipe.generator.model}).model_dump(mode="json")
    examples = {"comparison": ["gan", "real-long"], "patch_px": 2240, "epochs": 100}
    lines = ["# Settings for `wsi-ipf study --config`. Options override this file."]
    for table, comments in COMMENTS.items():
        lines += ["", f"[{table}]"] if table else [""]
        for key, comment in comments.items():
            value = (values[table] if table else values)[key]
            implied = table == "generator" and key != "model" and value == usual[table][key]
            prefix = "# " if value is None or implied else ""
            lines += [f"# {comment}", f"{prefix}{key} = {_toml(examples[key] if value is None else value)}"]
    return "\n".join(lines) + "\n"


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)
