"""The logits of each patch's tokens, from which maps are drawn.

A token is a cell of the encoder's feature map: a transformer's token, a position in a convolutional network's last
map, or a foundation model's tile. A patch's features are the mean of its tokens', so its logits split among them.

A study encodes patches before it has fitted any head. It therefore keeps the tokens' features, in one byte each, and
scores them when it draws the maps.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from torch import Tensor
from torch.nn import functional

from classify.backbones import Encoder
from classify.settings import EncoderSettings
from wsi_ipf.core.arrays import Ints, Mask
from wsi_ipf.core.digests import case_digest
from wsi_ipf.pathology.classifiers.kinds import ModelKind
from wsi_ipf.pathology.store import Entry, View
from wsi_ipf.pathology.store.feature_cache import BAG_KEY, FeatureCache, is_intact
from wsi_ipf.pathology.store.index import PARTS_FOLDER
from wsi_ipf.pathology.store.parts import BORDER_FOLDER, read_part_metadata

TOKEN_FEATURES_FOLDER = "tokens"  # in an artifact of features
TOKEN_LOGITS_FILE = "tokens.safetensors"  # in an artifact of scores
STORED_DTYPE = torch.float8_e4m3fn
MAX_POOLED_TOKEN_UM = 35  # finer tokens are pooled up to this width before they are kept, which bounds the disk
PATCHES_PER_CHUNK = 64
WIDEST_FOUNDATION_MODEL = 2560  # features

SlideKey = tuple[str, str]  # the case, and the image's name


class TokenLogits(NamedTuple):
    """One slide's logits for its map.

    Attributes:
        places: Each patch's x, y and size, in the slide's full-resolution pixels.
        logits: Patches x classes x side x side. The side is 1 if the encoder cannot be split.
        is_border: Which patches are border patches, which are in no table.
    """

    places: Ints
    logits: NDArray[np.float32]
    is_border: Mask

    @property
    def side(self) -> int:
        """The number of tokens along a patch's side."""
        return int(self.logits.shape[-1])

    def join(self, other: "TokenLogits") -> "TokenLogits":
        """Return these patches followed by further ones of the same slide."""
        return TokenLogits(
            np.concatenate([self.places, other.places]),
            np.concatenate([self.logits, other.logits]),
            np.concatenate([self.is_border, other.is_border]),
        )


TokenReader = Callable[[], TokenLogits | None]  # reads one slide's logits when its map is drawn; None if they are lost


def readers_by_slide(tokens: Mapping[SlideKey, TokenLogits]) -> dict[str, TokenReader]:
    """Return a reader for each slide, by its name, of logits that are in memory already."""
    return {name: partial(tokens.get, (case, name)) for case, name in tokens}


def has_slides(view: View) -> bool:
    """Return whether any of the view's patches has pixels and a place on a slide."""
    return any(entry.kind == "slide" and not entry.features for entry in view.entries)


def with_border_patches(view: View) -> View:
    """Return the view followed by the border patches of those slides that it holds whole."""
    borders = []
    for entry in view.entries:
        folder = view.path / PARTS_FOLDER / entry.part / BORDER_FOLDER
        is_whole_slide = entry.kind == "slide" and entry.count == len(view.part_metadata(entry)["patches"]["x"])
        if is_whole_slide and folder.is_dir():
            count = len(read_part_metadata(folder)["patches"]["x"])
            borders.append(replace(entry, part=f"{entry.part}/{BORDER_FOLDER}", start=0, count=count))
    return View.concat([view, View(view.as_store(), borders)])


def split_logits(head: ModelKind, features: Tensor, residuals: Tensor) -> Tensor:
    """Return the logits of each token, N x classes x side x side, whose mean is the patch's logits.

    A head with hidden units is linearised around each patch's features, as for a class activation map.

    Args:
        head: The model's head, on the tensors' device.
        features: The patches' features, N x width.
        residuals: The tokens' features less their patch's, N x width x side x side.
    """
    with torch.enable_grad():
        inputs = features.clone().requires_grad_()
        logits = head.patch_logits(inputs)
        gradients = [torch.autograd.grad(column.sum(), inputs, retain_graph=True)[0] for column in logits.unbind(1)]
    differences = (torch.stack(gradients, 1) @ residuals.flatten(2)).unflatten(2, residuals.shape[2:])
    return logits.detach().float()[..., None, None] + differences


class TokenScorer:
    """The `on_maps` of `encode` that scores every token as its patch is encoded."""

    def __init__(self, head: ModelKind, device: torch.device) -> None:
        self._head = deepcopy(head).to(device)
        self._batches: list[Tensor] = []

    def __call__(self, features: Tensor, maps: Tensor) -> None:
        """Score one batch."""
        self._batches.append(split_logits(self._head, features, maps - features[..., None, None]))

    def by_slide(self, view: View) -> dict[SlideKey, TokenLogits]:
        """Return each slide's logits, once the whole view has been encoded."""
        logits = torch.cat(self._batches).cpu().numpy()
        keys, table = _locate_patches(view)
        return {keys[number]: tokens for number, tokens in _split_by_image(table, logits).items()}


class TokenWriter:
    """The `on_maps` of `encode` that writes each case's token features to a cache, as soon as it is complete.

    Args:
        cache: Where the features are kept.
        cases: Each case's patches with their border patches, in the order in which they will be encoded.
    """

    def __init__(self, cache: FeatureCache, cases: Mapping[str, View]) -> None:
        self._cache = cache
        self._waiting = deque(cases.items())
        self._patch_um = View.concat(list(cases.values())).patch_um
        self._rows: list[tuple[Tensor, Tensor]] = []  # each patch's features and residuals

    def __call__(self, features: Tensor, maps: Tensor) -> None:
        """Take one batch."""
        residuals = functional.avg_pool2d(maps, pooling_factor(maps.shape[-1], self._patch_um))
        residuals = residuals - features[..., None, None]
        limit = torch.finfo(STORED_DTYPE).max
        stored = residuals.clamp_(-limit, limit).to(STORED_DTYPE).view(torch.uint8)
        self._rows += zip(features.cpu(), stored.cpu(), strict=True)
        while self._waiting and len(self._rows) >= len(self._waiting[0][1]):
            self._write_case(*self._waiting.popleft())

    def _write_case(self, case: str, view: View) -> None:
        features = torch.stack([row for row, _ in self._rows[: len(view)]])
        residuals = torch.stack([row for _, row in self._rows[: len(view)]]).contiguous()
        del self._rows[: len(view)]
        if has_slides(view):
            _, table = _locate_patches(view)
            self._cache.write(case, residuals.numpy(), patches=features.numpy(), table=table)


def pooling_factor(side: int, patch_um: float | None) -> int:
    """Return the number of tokens along a side that are averaged into one before a study keeps them."""
    if not patch_um:
        return 1
    divisors = (factor for factor in range(2, side + 1) if side % factor == 0)
    return max((factor for factor in divisors if factor * patch_um / side <= MAX_POOLED_TOKEN_UM), default=1)


def count_token_bytes(settings: EncoderSettings, patch_um: float | None) -> int:
    """Return about how much a study keeps of each patch's tokens. A foundation model is too large to build for that."""
    if settings.tile_um:
        return settings.tiles**2 * WIDEST_FOUNDATION_MODEL
    with torch.random.fork_rng(devices=[]):
        encoder = Encoder(settings).eval()
    return encoder.width * (encoder.map_side // pooling_factor(encoder.map_side, patch_um)) ** 2


def token_features_file(features: Path, case: str) -> Path:
    """Return where an artifact of features has a case's token features. Those of version 0.2 have none."""
    return features / TOKEN_FEATURES_FOLDER / f"{case_digest(case)}.safetensors"


def score_token_features(file: Path, head: ModelKind) -> dict[int, TokenLogits]:
    """Return the logits of a case's kept tokens, by the index of each slide among its images. Damage gives none."""
    if not is_intact(file):
        return {}
    tensors = load_file(file)
    features = torch.from_numpy(tensors["patches"]).split(PATCHES_PER_CHUNK)
    residuals = torch.from_numpy(tensors[BAG_KEY]).view(STORED_DTYPE).split(PATCHES_PER_CHUNK)
    logits = [split_logits(head, rows, stored.float()) for rows, stored in zip(features, residuals, strict=True)]
    return _split_by_image(tensors["table"], torch.cat(logits).numpy())


def write_token_logits(folder: Path, view: View, tokens: Mapping[SlideKey, TokenLogits]) -> None:
    """Save the logits in an artifact of scores. Slides can be renamed, so they go by their index in the view."""
    tensors: dict[str, NDArray[Any]] = {}
    for index, entry in enumerate(view.entries):
        if slide_tokens := tokens.get((entry.case, entry.name)):
            tensors |= {f"{index}.{name}": values for name, values in slide_tokens._asdict().items()}
    save_file(tensors, folder / TOKEN_LOGITS_FILE)


def read_token_logits(folder: Path) -> dict[int, TokenLogits]:
    """Read what `write_token_logits` saved, by the index of each slide in the view."""
    fields: dict[int, dict[str, NDArray[Any]]] = defaultdict(dict)
    for key, values in load_file(folder / TOKEN_LOGITS_FILE).items():
        index, _, name = key.partition(".")
        fields[int(index)][name] = values
    return {index: TokenLogits(**values) for index, values in fields.items()}


def _locate_patches(view: View) -> tuple[Sequence[SlideKey], Ints]:
    """Return the view's images, and for each patch its image's index, x, y, size and whether it is a border patch.

    A patch that has no place on a slide gets the index -1.
    """
    keys = list(dict.fromkeys((entry.case, entry.name) for entry in view.entries))
    index_of = {key: index for index, key in enumerate(keys)}
    entries: list[Entry] = view.per_patch(lambda entry: entry)
    table = np.full((len(entries), 5), -1, np.int64)
    for position, (entry, row) in enumerate(zip(entries, view.rows(), strict=True)):
        if entry.kind == "slide":
            is_border = entry.part.endswith(BORDER_FOLDER)
            table[position] = np.array([index_of[entry.case, entry.name], row.x, row.y, row.size, is_border])
    return keys, table


def _split_by_image(table: Ints, logits: NDArray[np.float32]) -> dict[int, TokenLogits]:
    """Share out the logits by the first column of a table from `_locate_patches`."""
    by_image = {}
    for index in set(table[:, 0].tolist()) - {-1}:
        rows = table[:, 0] == index
        places = np.ascontiguousarray(table[rows, 1:4])
        by_image[index] = TokenLogits(places, np.ascontiguousarray(logits[rows]), table[rows, 4] > 0)
    return by_image
