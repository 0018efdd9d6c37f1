"""The interface of a CT method, through which one study, one evaluation and one prediction serve all methods."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, runtime_checkable

import pandas as pd
from numpy.typing import NDArray
from pydantic import Field

from wsi_ipf.core.arrays import LabelVolume
from wsi_ipf.core.errors import InputError, Message
from wsi_ipf.core.settings import Settings, read_preset_and_config
from wsi_ipf.ct.base.records import PreparedScan
from wsi_ipf.ct.base.report import ReportContent, ScanOutputs
from wsi_ipf.ct.lungs import read_scan_and_lungs
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import MethodColumns, ScanRow, read_scan_table
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.tasks import TaskContext

ALL_GROUPS = "all"  # in `trained_on`, names the model that was trained on every scanner or kernel

ScanArrays = dict[str, NDArray[Any]]  # each is saved as NAME.npy
ResultTables = dict[str, pd.DataFrame]  # each is written as NAME.csv


class CtRecipe(Settings):
    """The settings that every CT method has."""

    preset: str = "standard"
    seed: int = Field(default=0, ge=0)
    folds: int = Field(default=5, ge=2)


@runtime_checkable
class BackboneRecipe(Protocol):
    """The settings of a method that fine-tunes a timm backbone."""

    @property
    def backbone(self) -> str:
        """The backbone's name in timm."""

    @property
    def input_px(self) -> int:
        """The side of the backbone's input."""

    @property
    def pretrained(self) -> bool:
        """Whether training starts from pretrained weights."""


RecipeT = TypeVar("RecipeT", bound=CtRecipe)
ModelT = TypeVar("ModelT")


class IneligibleScanError(InputError):
    """A scan that the method's inclusion criteria leave out."""


class CtMethod(ABC, Generic[RecipeT, ModelT]):
    """A way of learning from chest CT, generic in its recipe and in the type of its loaded model.

    A study calls `extract` once for each scan, then `fit`, `load` and `score` for each fold, and last `summarise`.
    Prediction calls `load`, and then `predict` for each scan.

    Args:
        settings: The values of the recipe's fields. Those that are missing take their defaults.

    Attributes:
        name: The method's name in the registry and in a model's manifest.
        title: The title of its reports.
        limitations: A warning that is shown with every result.
        columns: The columns that it reads from a table of scans, besides those that every method reads.
        presets: The settings of each preset. All presets are applied on top of "standard".
        extraction_settings: The names of the settings that `extract` reads.
        group_column: An optional column, such as `scanner`. Models are also trained on each of its values alone.
        recipe_type: The class of its settings.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    limitations: ClassVar[str]
    columns: ClassVar[MethodColumns]
    presets: ClassVar[Mapping[str, Mapping[str, Any]]]
    extraction_settings: ClassVar[tuple[str, ...]]
    group_column: ClassVar[str] = ""
    recipe_type: type[RecipeT]

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.recipe = self.recipe_type.model_validate(settings)

    @classmethod
    def for_table(cls, table: Path) -> "type[CtMethod[Any, Any]]":
        """Return the class that learns from this table. A method with several kinds of table overrides it."""
        return cls

    @classmethod
    def from_preset(cls, preset: str | None, config: Path | str | None, overrides: Mapping[str, Any]) -> Self:
        """Create the method from a preset, a settings file and overrides, of which the later take precedence.

        Args:
            preset: A key of `presets`. None means the preset that the file names, or else "standard".
            config: A TOML file of settings, if there is one.
            overrides: Single settings. A value of None changes nothing.
        """
        name, file_settings, source = read_preset_and_config(preset, config, cls.presets)
        layers = (cls.presets["standard"], cls.presets[name], file_settings, overrides, {"preset": name})
        recipe = cls.recipe_type.resolve(*layers, source=source)
        return cls(recipe.model_dump())

    @property
    def repeats(self) -> int:
        """The number of times that cross-validation is repeated, each time with new folds."""
        return 1

    @property
    def caveat_keys(self) -> list[str]:
        """The keys of the caveats that follow from the settings."""
        keys = []
        if self.recipe.preset == "quick":
            keys.append("small-trial")
        if isinstance(self.recipe, BackboneRecipe) and not self.recipe.pretrained:
            keys.append("random-start")
        return keys

    def read_rows(self, table: Path) -> tuple[list[ScanRow], list[Message]]:
        """Return the rows of a table of labelled scans, and the table's problems."""
        return read_scan_table(table, self.columns)

    def warnings(self, rows: Sequence[ScanRow]) -> list[str]:
        """Return the warnings that the report must give about these scans."""
        return []

    def pretrained_files(self) -> dict[str, Path]:
        """Return the files of pretrained weights that `fit` needs, and download them if they are missing."""
        if not isinstance(self.recipe, BackboneRecipe):
            return {}
        from wsi_ipf.experiment.backbones import find_backbone  # timm is slow to import, and only some methods need it

        return find_backbone(self.recipe.backbone, self.recipe.input_px, pretrained=self.recipe.pretrained).files

    def read_scan_and_mask(self, row: ScanRow) -> tuple[Scan, LabelVolume]:
        """Return a labelled scan and the mask that `extract` is given, which by default is of the lungs."""
        return read_scan_and_lungs(row)

    @abstractmethod
    def check_row(self, row: ScanRow) -> None:
        """Raise `InputError` for any problem of the row that can be seen without opening the scan."""

    @abstractmethod
    def extract(self, scan: Scan, lungs: LabelVolume, row: ScanRow) -> ScanArrays:
        """Return all that `fit` and `score` need of a labelled scan. Nothing may be fitted, as all folds share it."""

    @abstractmethod
    def strata(self, scans: Sequence[PreparedScan]) -> dict[str, str]:
        """Return each case's stratum, by which the folds are stratified."""

    @abstractmethod
    def fit(self, scans: Sequence[PreparedScan], context: TaskContext) -> dict[str, Any]:
        """Fit a model to the scans, write it to the context's folder, and return the details for its manifest."""

    @abstractmethod
    def load(self, model: Artifact, device: str) -> ModelT:
        """Load a model that `fit` wrote."""

    @abstractmethod
    def score(self, model: ModelT, scan: PreparedScan, outputs: ScanOutputs | None) -> ResultTables:
        """Score one held-out scan, and return its tables, among which "cases" has one row.

        Args:
            model: The result of `load`.
            scan: The scan's extracted arrays and its row.
            outputs: Where to write maps and pictures. None skips all the work that needs the whole scan.
        """

    @abstractmethod
    def summarise(self, tables: ResultTables, models: Sequence[Artifact]) -> ReportContent:
        """Return the report's content, from the tables of all scored scans and the models that scored them."""

    @abstractmethod
    def predict(
        self, model: ModelT, scan: Scan, lungs: LabelVolume, row: ScanRow, outputs: ScanOutputs
    ) -> ResultTables:
        """Apply a model to one unlabelled scan, and return its tables, among which "cases" has one row.

        Args:
            model: The result of `load`.
            scan: The scan.
            lungs: Its lung mask.
            row: Its row, which may name the reconstruction kernel.
            outputs: Where to write maps and pictures.
        """

    @abstractmethod
    def describe_prediction(self, case_row: Mapping[Any, Any]) -> str:
        """Describe a row of `predict`'s "cases", in words that complete the sentence "The model ..."."""
