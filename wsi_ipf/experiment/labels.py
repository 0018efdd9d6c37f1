"""Placing the user's labels in the positive class, the negative class, or neither."""

from collections.abc import Iterable, Mapping, Sequence

from wsi_ipf.core.names import canonical_name, join_names
from wsi_ipf.core.settings import Settings

DEFAULT_POSITIVE = "IPF"
PROBABILITY_COLUMN = "probability"
MAX_CLASSES = 20
NO_LABELS = "no case has both a label and patches; check the table, and the store's quality.html"


class Classes(Settings):
    """What a model tells apart: one label from the others together, or with `apart` every label from each other."""

    positive: str
    negative: tuple[str, ...]
    apart: bool = False  # the name on disk of `is_multiclass`

    @property
    def is_multiclass(self) -> bool:
        """Whether each label is a class of its own."""
        return self.apart

    @property
    def negative_name(self) -> str:
        """The name of the negative class: its only label, or else `non-POSITIVE`."""
        return self.negative[0] if len(self.negative) == 1 else f"non-{self.positive}"

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the classes, in the order of a network's outputs."""
        return (self.positive, *self.negative) if self.is_multiclass else (self.negative_name, self.positive)

    @property
    def roles(self) -> dict[str, str]:
        """A name for each class that is safe in a path, such as `positive` or `class-2`."""
        if self.is_multiclass:
            return {name: f"class-{number}" for number, name in enumerate(self.names, 1)}
        return {self.positive: "positive", self.negative_name: "negative"}

    @property
    def columns(self) -> dict[str, str]:
        """The classes whose probability a table gives, each with its column."""
        if self.is_multiclass:
            return {name: f"{PROBABILITY_COLUMN}_{name}" for name in self.names}
        return {self.positive: PROBABILITY_COLUMN}

    @property
    def description(self) -> str:
        """The task in words, such as `IPF against NSIP`."""
        if self.is_multiclass:
            return f"{', '.join(self.names[:-1])} or {self.names[-1]}"
        return f"{self.positive} against {self.negative_name}"

    def class_index(self, label: str) -> int:
        """Return the index of a label's class in `names`."""
        if self.is_multiclass:
            return [canonical_name(name) for name in self.names].index(canonical_name(label))
        return int(self.is_positive(label))

    def class_name(self, label: str) -> str:
        """Return the name of a label's class."""
        return self.names[self.class_index(label)]

    def is_positive(self, label: str) -> bool:
        """Return whether a label, in any spelling, is the positive one."""
        return canonical_name(label) == canonical_name(self.positive)

    def includes(self, label: str) -> bool:
        """Return whether a label, in any spelling, belongs to one of the classes."""
        return canonical_name(label) in map(canonical_name, (self.positive, *self.negative))


def resolve_binary_classes(
    labels: Iterable[str], positive: str, negative: Sequence[str] = (), exclude: Sequence[str] = (), strict: bool = True
) -> tuple[Classes, list[str]]:
    """Place each label in the positive class, the negative class, or neither.

    Args:
        labels: The labels in the table. Empty ones are ignored.
        positive: The positive label.
        negative: The negative labels. They need no naming if the table has only one label besides the positive.
        exclude: Labels to leave out.
        strict: Whether both classes, and every label that is named, must occur in the table, as for training.

    Returns:
        The classes in the table's own spelling, and the problems that forbid their use.
    """
    present = _spelling_by_canonical_name(labels)
    positive_key = canonical_name(positive)
    negative_keys = _canonical_names(negative)
    excluded = _canonical_names(exclude)
    problems = [
        f"{name} is placed twice among the positive, the negative and the excluded labels; place it once"
        for name in dict.fromkeys([*negative, *exclude])
        if canonical_name(name) == positive_key or canonical_name(name) in negative_keys & excluded
    ]
    other_keys = present.keys() - {positive_key} - excluded
    if len(present) == 2 and positive_key in present and not negative_keys:
        negative_keys = other_keys
    unplaced = sorted(present[key] for key in other_keys - negative_keys)

    if strict and not present:
        problems.append(NO_LABELS)
    elif strict and positive_key not in present:
        problems += _absent_label_problems([positive], present, "name the positive one with --positive")
    elif unplaced:
        listed = join_names(sorted(present.values()))
        problems.append(f"the labels are {listed}; place {join_names(unplaced)} with --negative or --exclude")
    elif strict and not other_keys:
        problems.append(f"every case is labelled {positive}; add negative cases")
    if strict and present:
        problems += _absent_label_problems([*negative, *exclude], present, "check --negative and --exclude")
    negatives = tuple(sorted(present[key] for key in negative_keys & other_keys))
    return Classes(positive=present.get(positive_key, positive), negative=negatives), problems


def resolve_multiclass(
    labels: Iterable[str], named: Sequence[str], exclude: Sequence[str] = (), strict: bool = True
) -> tuple[Classes, list[str]]:
    """Make each of the named labels a class of its own.

    Args:
        labels: The labels in the table. Empty ones are ignored.
        named: The labels that are to be classes, in the order of the model's outputs.
        exclude: Labels to leave out. Every label must be named or excluded.
        strict: Whether all of those must occur in the table, as for training. The table's spelling is then used.

    Returns:
        The classes, and the problems that forbid their use.
    """
    present = _spelling_by_canonical_name(labels)
    if strict and not present:
        return _separate_classes(named), [NO_LABELS]

    excluded = _canonical_names(exclude)
    unplaced = sorted(present[label] for label in present.keys() - _canonical_names(named) - excluded)
    problems = []
    if unplaced:
        remedy = "add to --classes or --exclude" if strict else "--exclude"
        problems.append(f"the classes are {', '.join(named)}; {remedy} the other labels, {join_names(unplaced)}")
    if strict:
        problems += [
            f"{name} is both in --classes and in --exclude; place it once"
            for name in named
            if canonical_name(name) in excluded
        ]
        problems += _absent_label_problems([*named, *exclude], present, "check --classes and --exclude")
        named = [present.get(canonical_name(name), name) for name in named]
    return _separate_classes(named), problems


def _separate_classes(names: Sequence[str]) -> Classes:
    return Classes(positive=names[0], negative=tuple(names[1:]), apart=True)


def _canonical_names(names: Iterable[str]) -> set[str]:
    return set(map(canonical_name, names))


def _spelling_by_canonical_name(labels: Iterable[str]) -> dict[str, str]:
    """Map each label's canonical name to its spelling in the table. Of several, the one that sorts first is kept."""
    return {canonical_name(label): label for label in sorted(set(labels) - {""}, reverse=True)}


def _absent_label_problems(names: Iterable[str], present: Mapping[str, str], remedy: str) -> list[str]:
    """Return a message for each of the named labels that no case has."""
    listed = join_names(sorted(present.values()))
    return [
        f"no case is labelled {name} (the labels are {listed}); {remedy}"
        for name in names
        if canonical_name(name) not in present
    ]
