"""The layout that docs/architecture.md promises."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("wsi_ipf", "gan", "classify")
SOURCE_FILES = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]


def mirrors_a_module(test_file):
    folder = test_file.parent.relative_to(ROOT / "tests")
    source_folder = ROOT / folder if folder.parts[0] in PACKAGES else ROOT / "wsi_ipf" / folder
    return any(f"{test_file.stem}_".startswith(f"test_{module.stem}_") for module in source_folder.iterdir())


def test_each_test_file_is_named_after_a_module():
    test_files = [file for file in (ROOT / "tests").glob("*/**/test_*.py") if file.parent.name != "stand_in"]
    assert test_files
    assert [file for file in test_files if not mirrors_a_module(file)] == []


def test_no_class_name_is_defined_twice():
    statements = [statement for file in SOURCE_FILES for statement in ast.parse(file.read_text("utf-8")).body]
    names = Counter(statement.name for statement in statements if isinstance(statement, ast.ClassDef))
    assert names
    assert [name for name, count in names.items() if count > 1] == []


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    files = [*SOURCE_FILES, *(ROOT / "tests").rglob("*.py"), *(ROOT / "benchmarks").glob("*.py")]
    assert named
    assert [name for name in named if not any(file.match(name) for file in files)] == []
