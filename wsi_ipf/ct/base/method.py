"""The interface that every CT method implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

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

ALL_GROUPS = "all"

ScanArrays = dict[str, NDArray[Any]]
ResultTables = dict[str, pd.DataFrame]  # each becomes NAME.csv


class CtRecipe(Settings):
    preset: str = "standard"
    seed: int = Field(default=0, ge=0)
    folds: int = Field(default=5, ge=2)


RecipeT = TypeVar("RecipeT", bound=CtRecipe)
ModelT = TypeVar("ModelT")


class IneligibleScanError(InputError):
    """A scan that the method's rules leave out."""


class CtMethod(ABC, Generic[RecipeT, ModelT]):
    name: ClassVar[str]
    title: ClassVar[str]
    limitations: ClassVar[str]  # shown with every result
    columns: ClassVar[MethodColumns]
    presets: ClassVar[Mapping[str, Mapping[str, Any]]]
    extraction_settings: ClassVar[tuple[str, ...]]  # the settings that `extract` reads
    group_column: ClassVar[str] = ""  # a column; models are also trained on each of its values alone
    recipe_type: type[RecipeT]

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.recipe = self.recipe_type.model_validate(settings)

    @classmethod
    def for_table(cls, table: Path) -> "type[CtMethod[Any, Any]]":
        """The method that learns from such a table."""
        return cls

    @classmethod
    def from_preset(cls, preset: str | None, config: Path | str | None, overrides: Mapping[str, Any]) -> Self:
        name, written, source = read_preset_and_config(preset, config, cls.presets)
        layers = cls.presets["standard"], cls.presets[name], written, overrides, {"preset": name}
        return cls(cls.recipe_type.resolve(*layers, source=source).model_dump())

    @property
    def repeats(self) -> int:
        return 1

    @property
    def caveat_keys(self) -> list[str]:
        applies = {
            "small-trial": self.recipe.preset == "quick",
            "random-start": not getattr(self.recipe, "pretrained", True),  # in any method that has the setting
        }
        return [mark for mark, applying in applies.items() if applying]

    def read_rows(self, table: Path) -> tuple[list[ScanRow], list[Message]]:
        return read_scan_table(table, self.columns)

    def warnings(self, rows: Sequence[ScanRow]) -> list[str]:
        """What the report must say of these scans."""
        return []

    def pretrained_files(self) -> dict[str, Path]:
        """The files of pretrained weights that fitting needs, downloaded if need be."""
        return {}

    def read_scan_and_mask(self, row: ScanRow) -> tuple[Scan, LabelVolume]:
        """A labelled scan, and its mask."""
        return read_scan_and_lungs(row)

    @abstractmethod
    def check_row(self, row: ScanRow) -> None:
        """Raise whatever can be seen without opening the scan."""

    @abstractmethod
    def extract(self, scan: Scan, lungs: LabelVolume, row: ScanRow) -> ScanArrays:
        """All that fitting and scoring need of a labelled scan. Nothing in it is fitted."""

    @abstractmethod
    def strata(self, scans: Sequence[PreparedScan]) -> dict[str, str]:
        """By case, the class that folds are balanced by."""

    @abstractmethod
    def fit(self, scans: Sequence[PreparedScan], context: TaskContext) -> dict[str, Any]:
        """Write a model to the context's folder, and return its details."""

    @abstractmethod
    def load(self, model: Artifact, device: str) -> ModelT: ...

    @abstractmethod
    def score(self, model: ModelT, scan: PreparedScan, files: ScanOutputs | None) -> ResultTables:
        """Among them "cases", with one row. With `files`, also do what takes the whole scan."""

    @abstractmethod
    def summarise(self, tables: ResultTables, fits: Sequence[Artifact]) -> ReportContent: ...

    @abstractmethod
    def predict(
        self, model: ModelT, scan: Scan, lungs: LabelVolume, row: ScanRow, files: ScanOutputs
    ) -> ResultTables: ...

    @abstractmethod
    def describe_prediction(self, scan: Mapping[Any, Any]) -> str:
        """A row of `predict`'s cases, as the end of a sentence whose subject is the model."""
