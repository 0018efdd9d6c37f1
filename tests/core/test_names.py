"""When two spellings are the same name."""

import random

import pytest

from wsi_ipf.core.names import canonical_name, preferred_spellings, spelling_variants

SAME = [
    ("007", "7", "7.0", "7,00", "\uff17", "\u0667"),
    ("P-9", "P9", "p 9", "P_009", "P\u20139", "P - 9", "\uff30\uff19", "P\u200d9", "P.9"),
    ("P9", "P- 9", "P -9", "P--9", "P_-9", "P#9", "P:9", "P9.", "P9_"),
    ("S21-003", "s21/3", "S21.003", "S 21 3"),
    ("Leeds", "LEEDS", "Leeds."),
    ("St. James's", "St James\u2019s"),
    ("Z\u00fcrich", "Zu\u0308rich"),
    ("non-IPF", "Non IPF", "non_ipf"),
    ("UIP-", "UIP -", "uip\u2212"),
]
DIFFERENT = [
    ("1-12", "11-2", "112", "1.12"),
    ("IPF", "IPF?", "?IPF", "IPF*", "(IPF)"),
    ("UIP", "UIP+", "UIP-", "UIP+/-"),
    ("ER- PR+", "ER+ PR+", "ER PR+", "ER-/PR+"),
    ("1", "-1", "10", "1.1", "1.10", "1.01", "<1", ">1"),
    ("dose 0.05", "dose 0.5"),
    ("P1", "P10", "P100", "P1a"),
    ("", "-", "0", "?"),
]


@pytest.mark.parametrize("names", SAME, ids=lambda names: names[0])
def test_spellings_of_one_name_are_the_same(names):
    assert spelling_variants(names) == [sorted(names)], [canonical_name(name) for name in names]


@pytest.mark.parametrize("names", DIFFERENT, ids=lambda names: names[0])
def test_different_names_stay_apart(names):
    assert spelling_variants(names) == []


def test_numbered_ids_are_the_same_exactly_when_their_numbers_are():
    rng = random.Random(0)
    numbers_of = {}
    for _ in range(3000):
        numbers = tuple(rng.randrange(25) for _ in range(rng.randint(1, 3)))
        digits = rng.choice("-_/ ").join(str(number).zfill(rng.randint(1, 4)) for number in numbers)
        numbers_of[rng.choice(["P", "p-", "P "]) + digits] = numbers
    pairs = {(canonical_name(name), numbers) for name, numbers in numbers_of.items()}
    assert len(pairs) == len(dict(pairs)) == len(set(numbers_of.values()))


def test_the_commonest_and_then_the_shortest_spelling_is_kept():
    assert preferred_spellings(["Leeds", "LEEDS", "Leeds", "01", "1.0", "1"]) == {
        **dict.fromkeys(["Leeds", "LEEDS"], "Leeds"),
        **dict.fromkeys(["01", "1.0", "1"], "1"),
    }
