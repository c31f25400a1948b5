"""Numbers as people spell them, where pandas' parser has left them as text."""

import re
from collections.abc import Iterable

import pandas as pd

_WORDS = ["nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none", "missing"]
MISSING = {spell(word) for word in _WORDS for spell in (str.lower, str.upper, str.title)}
MISSING |= {"", "NaN", "NaT", "-", "--", "–", "—", ".", "?"}
_SPACERS = " '’\u00a0\u202f\u2009"
_PLAIN = r"[-+−]?(?:(?:\d+[.,]?\d*|[.,]\d+)(?:[eEdD][-+−]?\d+)?|(?i:inf|infinity))"
# Numbers whose thousands are set apart, by their decimal mark.
_GROUPED = {
    mark: rf"[-+−]?[1-9]\d{{0,2}}(?:[{other}{_SPACERS}]\d{{3}})+(?:[{mark}]\d*)?"
    for mark, other in (".,", ",.")
}
is_number = re.compile("|".join([_PLAIN, *_GROUPED.values()])).fullmatch
is_padded = re.compile(r"0\d+").fullmatch  # as an id may be, which then stays text
_MOST_CLASSES = 12


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that some cell proves to be the decimal one. 1,234 and 1.234 prove nothing."""
    for cell in filter(is_number, cells):
        for mark, other in (".,", ",."):
            if cell.count(mark) == 1 and not re.fullmatch(_GROUPED[other], cell):
                return mark
    return None


def is_text(values: pd.Series) -> bool:
    return values.dtype.kind == "O"


def is_numeric(values: pd.Series) -> bool:
    return values.dtype.kind in "fiu"


def has_fractions(values: pd.Series) -> bool:
    return bool((values.head(20_000) % 1 > 0).any())


def sample(values: pd.Series) -> list[str]:
    """Some of a text column's cells that are not missing, from all along it."""
    some = values.iloc[:: max(1, len(values) // 200)].dropna().tolist() if is_text(values) else []
    return [cell for cell in map(str, some) if cell not in MISSING]


def to_numbers(text: pd.Series, mark: str = ".") -> tuple[pd.Series, pd.Series]:
    """The numbers, and where a cell is neither a number nor missing."""
    mark = decimal_mark(sample(text)) or mark
    plain = text.mask(
        text.str.fullmatch(_GROUPED[mark]), text.str.replace(rf"[^-+−\d{mark}]", "", regex=True)
    )
    is_plain = plain.str.fullmatch(_PLAIN)
    for written, meant in (",.", "−-", "De", "de"):
        plain = plain.str.replace(written, meant)
    return plain.where(is_plain).astype(float), ~(is_plain | text.isna() | text.isin(MISSING))


def tidied(values: pd.Series, mark: str = ".") -> pd.Series:
    """A column as numbers if all of it is, as dates or durations, or else as trimmed text."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = pd.Series(values.to_numpy(), values.index)
    if values.dtype.kind in "fiub":  # whole numbers may be epoch stamps, with too many digits
        return values.astype("int64" if values.dtype.kind == "i" and not values.hasnans else float)
    if values.dtype.kind in "mM":
        return values
    text = values.astype("str").str.strip()
    if not all(is_number(cell) and not is_padded(cell) for cell in sample(text)):
        return text
    numbers, is_stray = to_numbers(text, mark)
    return text if is_stray.any() else numbers


def as_text(values: pd.Series) -> pd.Series:
    text = values.astype("str").fillna("").reset_index(drop=True)
    return text.str.removesuffix(".0") if is_numeric(values) else text


def holds_quantities(values: pd.Series) -> bool:
    """Whether a column is meant as numbers, even if text has strayed into it or trails them."""
    if not is_text(values):
        return is_numeric(values)
    some = sample(values)
    quantity = r"[-+−–(<>$€£ ]*[\d.,]*\d(?:[eE][-+]?\d+)?\)? ?[^\d\s]{0,4}"
    if 5 * sum(bool(re.fullmatch(quantity, cell)) for cell in some) <= len(some):
        return False
    # A few values that recur are classes, such as Argos's 3, 2, 1, A and B, or 1 mM and 5 mM.
    return values.nunique() > _MOST_CLASSES or to_numbers(values)[1].sum() <= 1
