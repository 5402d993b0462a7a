"""Where data sets keep their golds."""

GOLD_COLUMNS = ("answer", "solution")  # in order of preference


def gold_as_text(gold: object) -> str:
    return ", ".join(map(str, gold)) if isinstance(gold, list) else str(gold)
