"""Read a text file: settle its separator and decimal mark, and have pandas parse its rows."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, compress, islice, zip_longest
from typing import IO, Any

import numpy as np
import pandas as pd

from sdeid.data.reading import cells, header, limits
from sdeid.data.reading.header import Row
from sdeid.data.reading.table import BLOCK, LINE, Options, Table, labelled, no_rows
from sdeid.errors import SdeidError

# A table has too few letters to tell all code pages apart: the µ of Windows would pass for Thai.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
# Spreadsheets write #N/A and #DIV/0! in cells, and sep=; on the first line.
_COMMENT = re.compile(rf'[ \t]*"?(?:(?!{header.SPREADSHEET_ERROR}|#N/A)#|%|//|sep=|@\s|@TYPE)+')
_SEPARATORS = ";\t|, "  # a space stands for any run of spaces and tabs
_SPACED_CELL = re.compile(r'"[^"]*"|(?i:date time\b)|[^\s(\[]\S* [(\[].*?[)\]]|\S+')
_SPACE_IN_STAMP = re.compile(r"(?<=\d\d[-/.]\d\d) (?=\d\d?:\d\d)|(?<=[-/.]\d{4}) (?=\d\d?:\d\d)")
_BLOCK = 1 << 18  # characters; the header must lie in the first block
_CHUNK = 1 << 20  # cells


@dataclass
class _Head:
    """What the first block of a file shows."""

    sep: str
    decimal: str
    above: list[str]  # the lines above the first row
    titles: list[str]  # those of them that are no comments
    names: Row
    body: list[Row]


def read_text(stream: IO[bytes], name: str, options: Options) -> Table:
    blocks = _blocks(stream, name, options.skiprows)
    lines = next(blocks, "").split("\n")
    head = _study(lines, name, options)
    first_line = options.skiprows + len(head.above) + 1
    content, initials = _rows(chain(["\n".join(lines[len(head.above) :])], blocks), head, name)
    is_blank = initials == ord("\n")
    is_row = ~is_blank & (initials != ord("\r"))
    numbers = np.arange(first_line, first_line + len(is_row), dtype=np.int32)[is_row]
    with content:
        frame = _parse(content, head, numbers, options.layout == "rows", name)
    notes = [f"The rows begin on line {first_line}."] if len(head.titles) > bool(head.names) else []
    frame[LINE], gaps = numbers[: len(frame)], is_blank.cumsum(dtype=np.int32)[is_row][: len(frame)]
    if 0 < np.count_nonzero(np.diff(gaps)) < len(frame) - 1:  # not if the file is double-spaced
        frame[BLOCK] = gaps
    return Table(name, frame, notes, header.periods("\n".join(head.above)))


def _blocks(stream: IO[bytes], name: str, skiprows: int) -> Iterator[str]:
    """The text, in whole lines."""
    import chardet  # late: arrays need not wait for it

    while stream.read(_BLOCK):  # a small archive may unpack to any size
        limits.require_unpacked(stream.tell(), name)
    stream.seek(0)
    encoding = chardet.detect(stream.read(1 << 14), include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise SdeidError(f"{name} is not text. Save it as CSV, or give it its format's extension.")
    stream.seek(0)
    with io.TextIOWrapper(stream, encoding, "replace") as text:
        next(islice(text, skiprows, skiprows), None)
        while block := text.read(_BLOCK) + (rest := text.readline(limits.MAX_LINE + 1)):
            limits.require_at_most(len(rest), limits.MAX_LINE, "characters on a line", name)
            block = block.removeprefix("\ufeff").rstrip("\x1a")
            yield re.sub(r"(?<=\d)[ \t]+# .*", "", block) if "#" in block else block


def _study(lines: list[str], name: str, options: Options) -> _Head:
    is_filled = (line.strip(" \t,;") and not _COMMENT.match(line) for line in lines)
    if not (filled := list(islice(compress(range(len(lines)), is_filled), 400))):
        raise no_rows(name)
    late = slice(max(len(filled) // 2, len(filled) - 40), None)
    texts = [lines[n] for n in filled]
    sep = options.sep or _separator(texts, late, options.decimal)
    rows = [_split(line, sep) for line in texts]
    if (start := header.first_row(rows, rows[late])) is None:
        raise no_rows(name)
    body, above = rows[start:], lines[: filled[start]]
    names = _headings(rows[:start], above, body, sep)
    decimal = options.decimal or _decimal_mark(body, sep, name)
    return _Head(sep, decimal, above, texts[:start], names, body)


def _split(line: str, sep: str) -> Row:
    if sep == " ":
        return [cell.strip('"') for cell in _SPACED_CELL.findall(_SPACE_IN_STAMP.sub("T", line))]
    row = next(csv.reader([line], delimiter=sep, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def _separator(lines: list[str], late: slice, decimal: str | None) -> str:
    """Of those that split most rows, the first to leave the fewest numbers run together."""
    faults = {}
    for sep in _SEPARATORS:
        is_decimal = sep == "," and _is_one_column(lines, late, decimal)
        rows = [_split(line[:1000], sep) for line in lines[late]]
        if 2 * sum(len(row) > 1 for row in rows) > len(rows) and not is_decimal:
            digits = [c for row in rows for c in row[:20] if re.fullmatch(r"[-+\d.,;|\seE]+", c)]
            faults[sep] = sum(not header.is_value(c) or c.endswith(",") for c in digits)
    return min(faults, key=faults.__getitem__, default=";")


def _is_one_column(lines: list[str], late: slice, decimal: str | None) -> bool:
    """A line such as 3,14 is one number or two. A heading tells, and so does a zero as in 3,04."""
    if decimal == "." or not all(re.fullmatch(r"[^,.]*(,[-+\deE]+)?", n) for n in lines[late]):
        return False
    if not all(header.is_value(line.strip()) for line in lines[late]):
        return False
    titles = [line for line in lines if not header.is_value(line.strip())]
    if decimal or not titles:
        return bool(decimal or re.search(r",0\d|-0,", "\n".join(lines)))
    return "," not in titles[-1]


def _headings(rows: list[Row], above: list[str], body: list[Row], sep: str) -> Row:
    if sep == " ":  # more words than columns are a title
        rows = [row for row in rows if len(row) <= len(body[0]) or len(row) == len(body[-1])]
    comments = [_COMMENT.sub("", line, count=1) for line in above if _COMMENT.match(line)]
    comments = [re.sub(r"(?i)^\s*(columns|fields):", "", line) for line in comments[-2:]]
    commented = [_split(line, sep) for line in comments if not re.search("[:=]", line)]
    return (
        header.from_rows(rows, body)
        or header.from_comments("\n".join(above), len(body[0]))
        or header.from_rows([row for row in commented if len(row) <= len(body[0])], body)
    )


def _decimal_mark(body: list[Row], sep: str, name: str) -> str:
    with_comma = [cell for row in body for cell in row if "," in cell and cells.is_number(cell)]
    if not with_comma:
        return "."
    mark = cells.decimal_mark(with_comma) or cells.decimal_mark(c for row in body for c in row)
    if mark is None and sep != ";":
        raise SdeidError(
            f"The comma of '{with_comma[0]}' in {name} may mark decimals or thousands. "
            "Set decimal=, for decimals, or decimal=. for thousands."
        )
    return mark or ","


def _rows(blocks: Iterator[str], head: _Head, name: str) -> tuple[io.BytesIO, np.ndarray]:
    """The text for pandas, and each line's first byte. A comment becomes a carriage return."""
    # Files that were joined repeat their header, and xvg ends a set with &.
    blank = "|".join([r"[ \t]+", "&", *map(re.escape, head.titles[-4:])])
    content, initials, lines = io.BytesIO(), [], 0
    for block in blocks:
        block = _SPACE_IN_STAMP.sub("T", block) if head.sep == " " and ":" in block else block
        block = "\n" + block.removesuffix("\n") + "\n"
        if (found := _initials(data := block.encode())).tobytes().strip(b"-0123456789"):
            block = re.sub(rf"\n(?:{blank})(?=\n)", "\n", block)
            found = _initials(data := re.sub(rf"\n{_COMMENT.pattern}.*", "\n\r", block).encode())
        content.write(data[1:])
        initials.append(found)
        limits.require_shape(lines := lines + len(found), 1, name)
    content.seek(0)
    return content, np.concatenate(initials)


def _initials(data: bytes) -> np.ndarray:
    codes = np.frombuffer(data, np.uint8)
    return codes[1:][codes[:-1] == ord("\n")]


def _parse(
    content: io.BytesIO, head: _Head, lines: np.ndarray, is_ragged: bool, name: str
) -> pd.DataFrame:
    width, expected = max(map(len, [head.names, *head.body])), len(head.names or head.body[0])
    if is_ragged:
        sep = None if head.sep == " " else head.sep.encode()
        width = expected = max(len(line.split(sep)) for line in content.getvalue().split(b"\n"))
    limits.require_shape(len(lines), width, name)
    texts = [
        k
        for k, column in enumerate(zip_longest(*head.body, fillvalue=""))
        if any(cells.is_padded(c) or not (c in cells.MISSING or cells.is_number(c)) for c in column)
    ]
    missing: Any = dict.fromkeys(range(width), cells.MISSING)
    missing |= {k: ["", "NA", "NaN", "nan"] for k in texts}  # a label may be "none"
    # Only spaces hide which cell a short row lacks.
    if must_be_full := head.sep == " " and not is_ragged and width - 1 not in texts:
        missing[width - 1] = [""]
    chunks = []
    try:
        for chunk in pd.read_csv(
            content,
            sep=r"\s+" if head.sep == " " else head.sep,
            decimal="." if head.decimal == head.sep else head.decimal,
            names=range(width),
            dtype=dict.fromkeys(texts, str) or None,
            na_values=list(cells.MISSING) if is_ragged else missing,
            keep_default_na=False,
            skipinitialspace=True,
            chunksize=max(1000, _CHUNK // width),
            low_memory=False,
        ):
            chunk = chunk.copy()  # which joins the columns in blocks, for speed in a wide table
            if not isinstance(chunk.index, pd.RangeIndex):  # pandas makes an index of spare cells
                raise _uneven(lines[0], name)
            is_short = must_be_full and chunk[width - 1].isna()
            if (is_uneven := chunk.iloc[:, expected:].notna().any(axis=1) | is_short).any():
                raise _uneven(lines[is_uneven[is_uneven].index[0]], name)
            for k in chunk.select_dtypes(exclude="number"):
                chunk[k] = (
                    chunk[k].str.strip() if k in texts else cells.tidied(chunk[k], head.decimal)
                )
            chunks.append(chunk.iloc[:, :expected])
    except pd.errors.ParserError as error:
        line = lines[0] - 1 + int([1, *re.findall(r"(?:line|row) (\d+)", str(error))][-1])
        raise _unclosed(line + 1, name) if "EOF" in str(error) else _uneven(line, name) from None
    frame = pd.concat(chunks)
    for column in frame.select_dtypes(["object", "str"]):
        frame[column] = text = frame[column].astype("str")
        # Two stray quotes would hide the rows between them in one cell.
        row = rf"\n(?:.*{re.escape(head.sep)}){{{expected - 1}}}"
        if len(frame) < len(lines) and (hides := text.str.contains(row)).any():
            raise _unclosed(lines[hides.argmax()], name)
    return labelled(frame, [*head.names, *[""] * width][:expected])


def _uneven(line: int, name: str) -> SdeidError:
    return SdeidError(
        f"Line {line} of {name} has more or fewer cells than the first. Correct it, with NaN in "
        "its gaps; or set sep=, skiprows=, or layout=rows if each row is a track."
    )


def _unclosed(line: int, name: str) -> SdeidError:
    return SdeidError(f"A quote on line {line} of {name} is not closed. Close it.")
