"""Placing the user's labels in the positive class, the negative class, or neither."""

from collections.abc import Iterable, Sequence

from wsi_ipf.core.listing import join_names
from wsi_ipf.core.names import canonical_name
from wsi_ipf.core.settings import Settings

DEFAULT_POSITIVE = "IPF"
PROBABILITY_COLUMN = "probability"
MAX_CLASSES = 20
NO_LABELS = "no case has both a label and patches; check the table, and the store's quality.html"


class Classes(Settings):
    """One label against the others together, or with `apart` each label as a class of its own."""

    positive: str
    negative: tuple[str, ...]
    apart: bool = False  # the name on disk of `is_multiclass`

    @property
    def is_multiclass(self) -> bool:
        """Whether each label is a class of its own."""
        return self.apart

    @property
    def negative_name(self) -> str:
        return self.negative[0] if len(self.negative) == 1 else f"non-{self.positive}"

    @property
    def names(self) -> tuple[str, ...]:
        """In the order of a network's outputs."""
        return (self.positive, *self.negative) if self.is_multiclass else (self.negative_name, self.positive)

    @property
    def roles(self) -> dict[str, str]:
        """For each class, a name that is safe in a path."""
        if self.is_multiclass:
            return {name: f"class-{number}" for number, name in enumerate(self.names, 1)}
        return {self.positive: "positive", self.negative_name: "negative"}

    @property
    def columns(self) -> dict[str, str]:
        """The classes whose probability a table gives, each with its column."""
        return (
            {name: f"{PROBABILITY_COLUMN}_{name}" for name in self.names}
            if self.is_multiclass
            else {self.positive: PROBABILITY_COLUMN}
        )

    @property
    def description(self) -> str:
        if self.is_multiclass:
            return f"{', '.join(self.names[:-1])} or {self.names[-1]}"
        return f"{self.positive} against {self.negative_name}"

    def class_index(self, label: str) -> int:
        """Of the label's class among `names`."""
        if self.is_multiclass:
            return [canonical_name(name) for name in self.names].index(canonical_name(label))
        return int(self.is_positive(label))

    def class_name(self, label: str) -> str:
        return self.names[self.class_index(label)]

    def is_positive(self, label: str) -> bool:
        return canonical_name(label) == canonical_name(self.positive)

    def includes(self, label: str) -> bool:
        return canonical_name(label) in map(canonical_name, (self.positive, *self.negative))


def resolve_multiclass(
    labels: Iterable[str], named: Sequence[str], exclude: Sequence[str] = (), strict: bool = True
) -> tuple[Classes, list[str]]:
    """Each of the named labels as a class of its own, and the problems. `strict` demands that all are present."""
    present = {canonical_name(label): label for label in sorted(set(labels) - {""}, reverse=True)}
    wanted, left_out = set(map(canonical_name, named)), set(map(canonical_name, exclude))
    listed, problems = join_names(sorted(present.values())), []
    if strict and not present:
        return Classes(positive=named[0], negative=tuple(named[1:]), apart=True), [NO_LABELS]
    if unplaced := sorted(present[label] for label in present.keys() - wanted - left_out):
        remedy = "add to --classes or --exclude" if strict else "--exclude"
        problems.append(f"the classes are {', '.join(named)}; {remedy} the other labels, {join_names(unplaced)}")
    if strict:
        problems += [
            f"{name} is both in --classes and in --exclude; place it once"
            for name in named
            if canonical_name(name) in left_out
        ]
        problems += [
            f"no case is labelled {name} (the labels are {listed}); check --classes and --exclude"
            for name in (*named, *exclude)
            if canonical_name(name) not in present
        ]
        named = [present.get(canonical_name(name), name) for name in named]
    return Classes(positive=named[0], negative=tuple(named[1:]), apart=True), problems


def resolve_binary_classes(
    labels: Iterable[str], positive: str, negative: Sequence[str] = (), exclude: Sequence[str] = (), strict: bool = True
) -> tuple[Classes, list[str]]:
    """The classes, in the user's own spelling, and the problems.

    `strict` demands both classes, and that every label named is present.
    """
    present = {canonical_name(label): label for label in sorted(set(labels) - {""}, reverse=True)}
    wanted, against, left_out = (
        canonical_name(positive),
        set(map(canonical_name, negative)),
        set(map(canonical_name, exclude)),
    )
    listed = join_names(sorted(present.values()))
    problems = [
        f"{name} is placed twice among the positive, the negative and the excluded labels; place it once"
        for name in dict.fromkeys([*negative, *exclude])
        if canonical_name(name) == wanted or canonical_name(name) in against & left_out
    ]
    others = present.keys() - {wanted} - left_out
    if len(present) == 2 and wanted in present and not against:
        against = others
    if strict and not present:
        problems.append(NO_LABELS)
    elif strict and wanted not in present:
        problems.append(
            f"no case is labelled {positive} (the labels are {listed}); name the positive one with --positive"
        )
    elif unplaced := sorted(present[label] for label in others - against):
        problems.append(f"the labels are {listed}; place {join_names(unplaced)} with --negative or --exclude")
    elif strict and not others:
        problems.append(f"every case is labelled {positive}; add negative cases")
    if strict and present:
        problems += [
            f"no case is labelled {name} (the labels are {listed}); check --negative and --exclude"
            for name in (*negative, *exclude)
            if canonical_name(name) not in present
        ]
    negatives = tuple(sorted(present[label] for label in against & others))
    return Classes(positive=present.get(wanted, positive), negative=negatives), problems
