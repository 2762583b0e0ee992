"""Refuse a label column that would carry dates, free text or identifiers into the index."""

from __future__ import annotations

import datetime
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median

from shards.archive import Entry
from shards.errors import UserError
from shards.labels.values import number

MONTH = r"(jan|feb|m[a\xe4]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
DAY = r"(0[1-9]|[12]\d|3[01])"
MONTH_NUMBER = r"(0[1-9]|1[0-2])"
DATE = re.compile(
    rf"\d{{1,4}}([-/.]) ?\d{{1,2}}\1 ?\d{{2,4}}|\d{{4}}([-/.])\d{{1,2}}\2\d|\d{{4}}\s*\u5e74"
    rf"|(?<![\d.,])(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{{4}}|\d{{6}})?(?!\d)"
    rf"|(?<![\d.,])({DAY}{MONTH_NUMBER}|{MONTH_NUMBER}{DAY})(19|20)\d\d(?!\d)"
    rf"|\b(19|20)\d\d[-/](0?[1-9]|1[0-2])\b|\b(0?[1-9]|1[0-2])/(19|20)\d\d\b"
    rf"|\b\d{{1,2}}(st|nd|rd|th|\.)?[-/ ]?{MONTH}[-/ ,]*\d\d"
    rf"|\b{MONTH}[-/ ]+\d{{1,2}}(st|nd|rd|th)?[-/ ,]*\d\d",
    re.I,
)
CONTACT = re.compile(r"\S@\S+\.\w|\d{3}[-. )]+\d{2,4}[-. ]\d{4}|\d+(\.\d+){4}")
LONG_NUMBER = re.compile(r"(?<![\d.,])\d{9}")
MIN_IDENTIFIER_NUMBER = 10**8
# Dates without separators, by digit count. A spreadsheet drops the leading zero of the first field.
COMPACT_DATE_FORMATS = {"%d%m%y": 6, "%m%d%y": 6, "%y%m%d": 6, "%Y%m": 6, "%d%m%Y": 8, "%m%d%Y": 8}
EXCEL_SERIALS = range(3654, 55154)  # 1910 to 2050
MIN_MEDIAN_SERIAL = 12_000  # 1932; cell counts and peptide levels have lower medians
MIN_DATE_FRACTION = 0.75  # the other rows may hold sentinels such as 0 or 99999
MAX_SAMPLED_VALUES = 1000
DATE_WORDS = {"date", "dob", "birthdate", "birthday", "born", "datetime", "timestamp", "studydate"}
IDENTIFIER_WORDS = {
    "mrn",
    "ssn",
    "uid",
    "accession",
    "surname",
    "address",
    "phone",
    "email",
    "zip",
    "postcode",
}
PERSON_WORDS = {"patient", "first", "last", "full", "family", "given", "subject", "physician", "doctor"}
LONGEST_CLASS, MOST_WORDS, MOST_CLASSES = 64, 7, 200
SHORTEST_IDENTIFIER = 5


def screen(name: str, title: str, entries: Sequence[Entry], identifiers: set[str]) -> None:
    """`name` is the label's, and `title` its column's. `identifiers` is from `archive_identifiers`."""
    labelled = [(entry, value) for entry in entries if (value := entry.facts.labels.get(name))]
    values = {value for _, value in labelled}
    numbers = {value: parsed for value in values if (parsed := number(value)) is not None}
    texts = values - numbers.keys()
    words = set(_words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title)))
    names_people = bool(words & {"name", "id"}) and words <= PERSON_WORDS | {"name", "id"}
    if words & DATE_WORDS or any(DATE.search(value[:200]) for value in values):
        kind, remedy = "dates", "Use an age or a number of days instead"
    elif notation := _find_date_notation([value for _, value in labelled], numbers):
        kind = f"dates (as {notation})"
        remedy = "Use an age instead; if the values are measurements, divide them by 1000"
    elif any(abs(parsed) >= MIN_IDENTIFIER_NUMBER for parsed in numbers.values()) or any(
        LONG_NUMBER.search(value[:200]) for value in values
    ):
        kind = "identifiers (numbers of 9 or more digits)"
        remedy = "If the values are measurements, use a larger unit"
    elif (
        words & IDENTIFIER_WORDS
        or names_people
        or any(CONTACT.search(text[:200]) for text in texts)
        or any(not identifiers.isdisjoint(_forms(value)) for value in values)
        or _follows_identity(labelled, len(values))
    ):
        kind, remedy = "identifiers", "Patients and studies are already in the index, as keyed hashes"
    elif any(len(text) > LONGEST_CLASS or len(text.split()) > MOST_WORDS for text in texts) or (
        len(texts) == len(values) and _are_too_varied(texts, len(labelled))
    ):
        kind, remedy = "free text", "Reduce it to a few short classes"
    else:
        return
    raise UserError(
        f"The column {title!r} holds {kind}, which could identify a patient. "
        f"Leave it out of --columns. {remedy}."
    )


def _find_date_notation(cells: list[str], numbers: dict[str, float]) -> str:
    """Name the numeric date notation that most `cells` fit, or return an empty string.

    One short number fits a date by chance, so the column is judged as a whole.
    """
    sample = [cell for cell in cells[:: max(1, len(cells) // MAX_SAMPLED_VALUES)] if numbers.get(cell) != 0]
    counts: Counter[str] = Counter()
    for cell in sample:
        value = numbers.get(cell, 0)
        counts["Excel serial numbers"] += int(value) in EXCEL_SERIALS
        digits = cell if cell.isdecimal() else f"{value:.0f}" if value % 1 == 0 else ""
        for date_format, width in COMPACT_DATE_FORMATS.items():
            if width - 1 <= len(digits) <= width:
                counts[date_format] += _is_date(digits.zfill(width), date_format)
    if not sample or median(numbers.get(cell, 0) for cell in sample) < MIN_MEDIAN_SERIAL:
        del counts["Excel serial numbers"]
    notation, count = max(counts.items(), key=lambda item: item[1], default=("", 0))
    return notation if count and count >= MIN_DATE_FRACTION * len(sample) else ""


def _is_date(digits: str, date_format: str) -> bool:
    try:
        date = datetime.datetime.strptime(digits, date_format)
    except ValueError:
        return False
    # strptime accepts fields without their leading zero.
    return 1900 <= date.year < 2100 and date.strftime(date_format) == digits


def archive_identifiers(entries: Iterable[Entry]) -> set[str]:
    """Numbers and whole names that are too long to equal a label by chance."""
    found = set()
    for text in {text for entry in entries for text in _own(entry)}:
        words = _words(text)
        if "^" in text:
            words = words[:2]  # family and given name
        if len(words) > 1 or any(character.isdigit() for character in text):
            found.add(_joined(words))
    return {text for text in found if len(text) >= SHORTEST_IDENTIFIER}


def _own(entry: Entry) -> list[str]:
    header = entry.header
    texts = [entry.facts.patient, header.patient, header.accession, header.study_uid, *header.identifiers]
    return [text for text in texts if text]


def _forms(value: str) -> set[str]:
    """The value, its words and its pairs of words, spelled as `archive_identifiers` spells them."""
    if number(value) is not None:
        return {value.lstrip("0")}
    words = _words(value[:200])
    pairs = (words[start : start + 2] for start in range(len(words)))
    return {_joined(words), *(word.lstrip("0") for word in words), *map(_joined, pairs)}


def _follows_identity(labelled: list[tuple[Entry, str]], distinct: int) -> bool:
    """Short numbers and single names prove nothing one at a time, but do when most rows repeat their own."""
    some = labelled[:: max(1, len(labelled) // 1000)]
    hits = 0
    for entry, value in some:
        own = [_joined(_words(text)) for text in _own(entry)]
        own += [word for text in entry.header.identifiers if "^" in text for word in _words(text) if word[1:]]
        if 2 * distinct > len(labelled) > 3:  # a class may well be a file's name, but not one of its own
            name = entry.path.rpartition("/")[2]
            own += [_joined(_words(text)) for text in (entry.path, name, name.partition(".")[0])]
        hits += _joined(_words(value)) in own
    is_few_numbers = distinct <= 2 and all(number(value) is not None for _, value in some)
    return 2 * hits > len(some) and not is_few_numbers


def _are_too_varied(texts: set[str], rows: int) -> bool:
    classes = len({text.casefold() for text in texts})
    return classes > MOST_CLASSES or (classes > 40 and 2 * classes > rows)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


def _joined(words: list[str]) -> str:
    return " ".join(sorted(words)).lstrip("0")
