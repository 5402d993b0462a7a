"""MC-TACO (Zhou, Khashabi, Ning and Roth, 2019) as four-option questions with one or more correct options."""

import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from datasets import DownloadManager

from .._utils.decoding import decode
from .._utils.errors import InputError, require_known
from .rows import Item, choice_item

# The Hub's copy is a loading script, which `datasets` no longer runs.
URL = "https://raw.githubusercontent.com/CogComp/MCTACO/0ba9b790ad5a87ab3eef0f0cb7819408192f9729/dataset"
FILES = ("dev_3783.tsv", "test_9442.tsv")
# The EARS paper holds out this share for testing.
_TEST_SHARE = 455 / 2455

_Candidates = list[tuple[str, bool]]


def load_mctaco(split: str, path: Path | None, *, split_by: str = "passage", seed: int = 0) -> list[Item]:
    """`split_by="item"` is the paper's random split, in which most test passages are also trained on."""
    require_known("split_by", split_by, ("passage", "item"))
    rng = random.Random(seed)
    by_passage: dict[str, list[Item]] = defaultdict(list)
    for (passage, question), candidates in _read_questions(_files(path)).items():
        for four in _fours(candidates, rng):
            options, correct = zip(*four, strict=True)
            by_passage[passage].append(choice_item(f"{passage}\n{question}", options, correct))

    units = list(by_passage.values())
    if split_by == "item":
        units = [[item] for unit in units for item in unit]
    rng.shuffle(units)
    test_size = round(sum(map(len, units)) * _TEST_SHARE)
    splits: dict[str, list[Item]] = {"train": [], "test": []}
    for unit in units:
        fits_in_test = len(splits["test"]) + len(unit) <= test_size
        splits["test" if fits_in_test else "train"] += unit
    return splits[split]


def _files(path: Path | None) -> list[Path]:
    if path is None:
        try:
            return [Path(file) for file in DownloadManager().download([f"{URL}/{name}" for name in FILES])]
        except Exception as error:
            raise InputError(f"Cannot download MC-TACO from {URL}: {error}") from error
    if path.is_file():
        return [path]
    found = {name: sorted(path.rglob(name)) for name in FILES}
    missing = [name for name, matches in found.items() if not matches]
    if missing:
        raise InputError(f"'{path}' lacks MC-TACO's {' and '.join(missing)}.")
    return [matches[0] for matches in found.values()]


def _read_questions(files: list[Path]) -> dict[tuple[str, str], _Candidates]:
    questions = defaultdict(list)
    for file in files:
        for number, line in enumerate(decode(file.read_bytes(), str(file)).split("\n"), start=1):
            if not line.strip():
                continue
            # The csv module would not do, because quotation marks are part of the text.
            fields = line.split("\t")
            if len(fields) != 5 or fields[3] not in ("yes", "no"):
                raise InputError(
                    f"'{file}', line {number}: expected a passage, a question, a candidate, 'yes' or 'no', and a "
                    "category, separated by tabs."
                )
            questions[fields[0], fields[1]].append((fields[2], fields[3] == "yes"))
    return questions


def _fours(candidates: _Candidates, rng: random.Random) -> Iterator[_Candidates]:
    """As many disjoint fours as can each be given a correct candidate."""
    rest = rng.sample(candidates, len(candidates))
    anchors = [candidate for candidate in rest if candidate[1]][: len(rest) // 4]
    for anchor in anchors:
        rest.remove(anchor)
    # Without this shuffle, the wrong candidates that the anchors left behind would all come first.
    rng.shuffle(rest)
    for i, anchor in enumerate(anchors):
        yield rng.sample([anchor, *rest[3 * i : 3 * i + 3]], 4)
