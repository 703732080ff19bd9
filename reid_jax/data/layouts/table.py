"""A user's CSV, as spreadsheets save it."""

import csv
import dataclasses
import difflib
import io
import math
import os
import re
from collections.abc import Iterable, Iterator

from reid_jax import files
from reid_jax.data import images
from reid_jax.data.dataset import Dataset, Folder
from reid_jax.data.records import Record, Records
from reid_jax.errors import UserError, listed
from reid_jax.features import JUNK, SPLITS, UNKNOWN
from reid_jax.labels import label
from reid_jax.times import Clock, check_unit

DEFAULT_NAME = "records.csv"  # A folder that holds this file stands for it.
REQUIRED = ("path", "camera")
Names = dict[str, str]  # What people also call each column, less any case, spaces and underscores.
OTHER_NAMES = {
    "path": "file filename filepath image imagename imagepath img imgpath",
    "person": "pid personid personname identity label subject subjectid vehicleid",
    "camera": "cam camid cameraid cameraname",
    "split": "subset set partition",
    "time": "timestamp datetime seconds ts",
    "track": "trackid tracklet trackletid",
    "mask": "maskpath maskfile",
}
SUFFIXES = (".csv", ".tsv", ".txt")
VIDEOS = (".mp4", ".mov", ".avi", ".mkv")
DELIMITERS = ",;\t|"
# A file's name on a later line of one cell: an open quote has run on into other rows.
SWALLOWED_ROW = re.compile(
    rf"\n.*({'|'.join(map(re.escape, (*images.SUFFIXES, *VIDEOS)))})", re.IGNORECASE
)
ROUNDED = re.compile(r"\d([.,]\d+)?E\+[1-9]\d")  # A long number, after a spreadsheet has saved it.
BLANKS = ("NA", "N/A", "#N/A", "nan", "NaN", "NULL", "null", "None")  # As other tools write them.
HEADER_LINES = 20  # A title may stand above the header.


def read(path: files.Path) -> Dataset | None:
    source = path / DEFAULT_NAME if path.is_dir() else path
    if not source.exists() or source.suffix.lower() not in SUFFIXES:
        return None
    dataset = of_rows(rows(source), source, source.parent, "CSV")
    return dataclasses.replace(dataset, sources=(str(source),))


def of_rows(
    numbered: Iterable[tuple[int, dict[str, str]]], source: object, root: files.Path, layout: str
) -> Dataset:
    """Check each line's cells, and return the data set. `source` is for messages."""
    clock = Clock()
    lines, taken, moved = [], [], 0
    unused: set[str] = set()
    for line, cells in numbered:
        try:
            taken.append(_record(cells, clock))
        except ValueError as error:
            raise UserError(f"{source} line {line}: {error}.") from error
        lines.append(line)
        unused.update(name for name in cells if cells[name] and name not in Record._fields)
        moved += cells.get("split", "").lower() not in ("", taken[-1].split)
    records = Records.of(taken)
    try:
        check_unit(records.time)
    except ValueError as error:
        raise UserError(f"{source}: {error}.") from error
    _refuse_leaks(source, str(root), records, lines)
    dataset = Dataset(layout, Folder(str(root)), records)
    if unused:
        dataset = dataset.noting(unused_note(unused))
    if unlabelled := (records.person == UNKNOWN).sum():
        despite = f", though {moved:,} are listed in another split" if moved else ""
        dataset = dataset.noting(f"{unlabelled:,} crop(s) have no person, so are gallery{despite}.")
    if blanks := sorted({*records.person, *records.camera}.intersection(BLANKS)):
        dataset = dataset.noting(
            f"The label {listed(blanks)} is read as a name. If it means unknown, leave it empty."
        )
    return dataset


def write(path: files.PathLike, records: Records) -> None:
    """Write the columns that are in use."""
    columns = {name: column.tolist() for name, column in vars(records).items()}
    columns["time"] = ["" if math.isnan(time) else time for time in columns["time"]]
    used = {name: cells for name, cells in columns.items() if any(cell != "" for cell in cells)}
    files.write(path, files.csv_text([list(used), *zip(*used.values())]))


def unused_note(columns: Iterable[str]) -> str:
    return f"Columns that are not used: {listed(sorted(map(repr, columns)))}."


def cells_of(text: str) -> list[str]:
    """Return what may be cells in some of a CSV, before its form is known."""
    return [cell.strip(' "') for cell in re.split(rf"[\r\n{DELIMITERS}]", text)]


def check_digits(cells: dict[str, str]) -> None:
    for name in ("person", "camera", "track"):
        if ROUNDED.fullmatch(cells.get(name, "")):
            raise ValueError(f"the {name} {cells[name]!r} has lost digits; save the column as text")


def rows(source: files.Path, columns: Names = OTHER_NAMES) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each line's number, and its cells by column."""
    try:
        lines = io.StringIO(source.read_bytes().decode("utf-8-sig"), newline=None).readlines()
    except UnicodeDecodeError as error:
        raise UserError(f"{source} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    top, delimiter, header = _header(source, lines, columns)
    reader = csv.reader(lines[top:], delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(SWALLOWED_ROW.search(cell) for cell in cells):
                raise csv.Error("a quote that opens above this line hides rows; remove it")
            cells = [_clean(cell) for cell in cells]
            if any(cells[len(header) :]):
                raise csv.Error(f"more cells than columns; quote any that hold {delimiter!r}")
            if any(cells) and [cell.lower() for cell in cells] != header:
                cells += [""] * (len(header) - len(cells))
                yield top + reader.line_num, dict(zip(header, cells))
    except csv.Error as error:
        raise UserError(f"{source} line {top + reader.line_num}: {error}.") from error


def _header(source: files.Path, lines: list[str], columns: Names) -> tuple[int, str, list[str]]:
    """Return the header's line number, its delimiter and its column names."""
    closest: list[str] = []  # The line that is most like a header.
    for number, line in enumerate(lines[:HEADER_LINES], 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            header = [_clean(cell).lower() for cell in cells]
            closest = max(
                closest,
                header,
                key=lambda names: sum(bool(_meant(name, columns)) for name in names),
            )
            if not set(REQUIRED) <= set(header):
                continue
            if twice := [name for name in columns if header.count(name) > 1]:
                raise UserError(f"{source} has the column {listed(twice)} twice. Remove one.")
            if advice := _near_misses(header, columns):
                raise UserError(f"{source} has a column that would not be read.{advice}")
            return number, delimiter, header
    missing = listed(name for name in REQUIRED if name not in closest)
    rest = "for labels, person" if "person" in columns else "for real times, start"
    advice = _near_misses(closest, columns) or f" Its header needs path,camera and, {rest}."
    raise UserError(f"{source} has no column for: {missing}.{advice}")


def _meant(name: str, columns: Names) -> str:
    """Return the column that a name most likely stands for, if any."""
    own = {other: column for column, rest in columns.items() for other in (column, *rest.split())}
    close = difflib.get_close_matches(re.sub(r"[\W_]", "", name), own, 1, cutoff=0.82)
    return own[close[0]] if close else ""


def _near_misses(header: list[str], columns: Names) -> str:
    """Reading on without such a column would lose the user's labels, times or split."""
    return "".join(
        f" Rename {name!r} to {column!r}, or to 'unused {name}' if it is something else."
        for name in header
        if (column := _meant(name, columns))
        and column not in header
        and not name.startswith("unused")
    )


def _clean(cell: str) -> str:
    cell = cell.strip()
    escaped = cell.startswith("'") and cell[1:].startswith(files.FORMULA_STARTS)
    return cell[1:] if escaped else cell


def _record(cells: dict[str, str], clock: Clock) -> Record:
    person = cells.get("person", UNKNOWN)
    for name in (*REQUIRED, "split") if person else REQUIRED:
        if cells.get(name) == "":
            raise ValueError(f"no {name}; add one or remove the row")
    check_digits(cells)
    split = cells.get("split", "").lower()
    if split and split not in SPLITS:
        raise ValueError(f"the split is {cells['split']!r}; use train, query or gallery")
    return Record(
        path=cells["path"].replace("\\", "/"),
        person=label(person),
        camera=label(cells["camera"]),
        split=split if person else "gallery",
        time=clock.seconds(cells["time"]) if cells.get("time") else math.nan,
        track=label(cells.get("track", "")),
        mask=cells.get("mask", "").replace("\\", "/"),
    )


def _refuse_leaks(source: object, root: str, records: Records, lines: list[int]) -> None:
    first_line: dict[str, int] = {}
    for path, line in zip(records.path.tolist(), lines):
        earlier = first_line.setdefault(os.path.normpath(os.path.join(root, path)), line)
        if earlier != line:
            raise UserError(
                f"{source} lists {path} on lines {earlier} and {line}. An image that is in two "
                "splits, or counts twice, would inflate the scores. Remove one row."
            )
    if both := records[records.person != JUNK].people_on_both_sides():
        raise UserError(
            f"{source} has people in both training and test ({listed(both)}), which would inflate "
            "the scores. Keep each person on one side, or rename them if they differ."
        )
