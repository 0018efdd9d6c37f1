"""The messages for invalid settings."""

import pytest


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ('arms = ["real", 3]', "arms: item 2 must be text in quotation marks, not 3"),
        ('arms = "real"', 'arms: must be a list in square brackets, not "real"'),
        ("folds = 1", "folds: must be at least 2, not 1"),
        ("tiling = 3", "tiling: must be a table of settings, not 3"),
        ("generator = 3", "generator: must be a table of settings"),
        ('generator.resolution = "big"', 'generator.resolution: must be a whole number, not "big"'),
        ("backbone_arguments.depth = [1]", "backbone_arguments.depth: must be a number, text, true or false"),
    ],
)
def test_a_wrong_setting_is_told_in_the_words_of_the_file(written, said, tmp_path, run):
    (config := tmp_path / "settings.toml").write_text(written)
    status, output = run("study", "cohort.csv", "-o", tmp_path / "out", "--config", config)
    assert status == 2
    assert output.splitlines()[1:] == [f"  - {said}"]
