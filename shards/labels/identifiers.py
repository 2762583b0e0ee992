"""Normalize patient IDs, so that every spelling of one ID compares equal."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection
from decimal import Decimal
from functools import lru_cache

# Values that anonymizers and operators enter instead of an ID.
PLACEHOLDER = re.compile(
    r"[\W_0x]*|anon(ym(ous|ized|ised|e)?)?([\W_]*(patient|id))?|unknown|none|null|n/?a|no[\W_]*(id|name)"
    r"|removed|redacted|de-?identified|patient([\W_]*id)?|id|test|default|temp|emergency",
    re.I,
)
GROUPED_INTEGER = re.compile(r"([1-9]\d{0,2}(?:[,. '\u2019]\d{3})+)(?:[.,]00?)?")
FLOAT_INTEGER = re.compile(r"(\d+)[.,]0+")
SCIENTIFIC = re.compile(r"\d(?:[.,](\d+))?e\+(\d\d?)")
TOKEN = re.compile(r"\d+|[^\W\d_]+")
# Shorter numbers keep their separators: site 1 patient 11 is not site 11 patient 1.
MIN_JOINED_DIGITS = 7


@lru_cache(4096)
def normalize_id(text: str) -> str:
    """Return the form shared by `001001`, `1001.0`, `1,001` and `1.001E+03`, or by `MRN-007` and `mrn7`."""
    text = unicodedata.normalize("NFKC", text).casefold().strip("'\"= \t")
    if match := GROUPED_INTEGER.fullmatch(text) or FLOAT_INTEGER.fullmatch(text):
        text = re.sub(r"\D", "", match[1])
    elif SCIENTIFIC.fullmatch(text):
        text = f"{Decimal(text.replace(',', '.')):f}".removesuffix(".0")
    tokens = TOKEN.findall(text)
    prefix = []
    while tokens and not tokens[0].isdecimal():
        prefix.append(tokens.pop(0))
    digits = "".join(tokens)
    is_uid = text.count(".") >= 4
    if digits.isdecimal() and (len(tokens) == 1 or (len(digits) >= MIN_JOINED_DIGITS and not is_uid)):
        tokens = [digits.lstrip("0") or "0"]
    return " ".join(["".join(prefix), *tokens]).strip()


def is_rounded_id(text: str) -> bool:
    """Whether a spreadsheet has dropped digits of the ID, as in `1.23457E+11`."""
    match = SCIENTIFIC.fullmatch(text.casefold())
    return match is not None and len(match[1] or "") < int(match[2])


@lru_cache(4096)
def _is_known_placeholder(text: str) -> bool:
    return PLACEHOLDER.fullmatch(text) is not None


def is_usable_id(text: str, placeholder_ids: Collection[str] = ()) -> bool:
    """Whether `text` identifies somebody. `placeholder_ids` are normalized values to reject as well."""
    return not (_is_known_placeholder(text) or (placeholder_ids and normalize_id(text) in placeholder_ids))


def is_usable_table_id(text: str, placeholder_ids: Collection[str] = ()) -> bool:
    """Like `is_usable_id`, but a table may number its patients from zero."""
    return is_usable_id(text, placeholder_ids) or (normalize_id(text) == "0" and "0" not in placeholder_ids)
