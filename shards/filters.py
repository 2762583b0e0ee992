"""Filters as users type them: `view == A4C and ef >= 55`, `view in A2C,A4C`, `>=55`."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.errors import UserError
from shards.manifest import MODES, SPLITS

QUOTED = r"""(?:"[^"]*"|'[^']*')"""
OPERATOR = r"==|=|!=|<=|>=|<|>|not\s+in\b|in\b|is\s+not\b|is\b"
CONDITION = re.compile(rf"({QUOTED}|.+?)\s*((?:[=!<>]|(?<=\s)(?:not\s+in|in|is)\b).*)", re.I | re.S)
RULE = re.compile(rf"({OPERATOR})?\s*(.*)", re.I | re.S)
ORDERINGS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# Right to name even where a data set has no such clip.
VOCABULARY = {"split": SPLITS, "mode": MODES}
EXAMPLE = "Write it like `view == A4C and ef >= 55`, `view in A2C,A4C` or `ef is not missing`."


def evaluate(where: str, column: Callable[[str], pa.ChunkedArray]) -> np.ndarray:
    """Which rows pass. `and` binds tighter than `or`."""

    def condition(text: str) -> np.ndarray:
        match = CONDITION.fullmatch(text)
        if not match:
            raise UserError(f"Cannot read the filter {text!r}. {EXAMPLE}")
        name = _unquote(match[1])
        return matching(name, column(name), match[2])

    def conjunction(text: str) -> np.ndarray:
        return reduce(np.logical_and, map(condition, _split(text, r"\s+and\s+")))

    return reduce(np.logical_or, map(conjunction, _split(where, r"\s+or\s+")))


def matching(name: str, values: pa.ChunkedArray, rule: str) -> np.ndarray:
    """Which values obey a rule. A missing value obeys none but `is missing`."""
    match = RULE.fullmatch(rule.strip())
    assert match
    operator, operand = " ".join((match[1] or "in").lower().split()), match[2]
    if not operand:
        raise UserError(f"The rule {rule!r} on {name!r} has no value. {EXAMPLE}")
    if operator.startswith("is") and operand.lower() in ("missing", "null", "none"):
        hits = pc.is_null(values)
    elif operator in ORDERINGS:
        hits = pc.call_function(ORDERINGS[operator], [values, _number(name, values, operand)])
    else:
        typed = _split(operand.strip("()[]{}"), ",") if operator.endswith("in") else [operand]
        hits = _among(name, values, [_unquote(text) for text in typed])
    if operator in ("!=", "not in", "is not"):
        hits = pc.and_(pc.invert(hits), pc.is_valid(values))
    return pc.fill_null(hits, False).to_numpy()


def _among(name: str, values: pa.ChunkedArray, typed: list[str]) -> pa.ChunkedArray:
    present = pc.unique(values).drop_null()
    wanted = [value for text in typed for value in _meant(name, present, text)]
    return pc.is_in(values, pa.array(wanted, values.type))


def _meant(name: str, present: pa.Array, text: str) -> list:
    """The column's own spellings of a typed value."""
    if pa.types.is_boolean(present.type):
        if text.lower() not in TRUTHS:
            raise UserError(f"{name!r} is true or false, not {text!r}.")
        return [TRUTHS[text.lower()]]
    if pa.types.is_string(present.type):
        same = pc.equal(pc.utf8_lower(present), text.lower())
    else:
        same = pc.equal(present, _number(name, present, text))
    found = present.filter(same).to_pylist()
    if found or text.lower() in VOCABULARY.get(name.lower(), ()):
        return found
    known = [str(value) for value in present[:1000].sort().to_pylist()]
    near = difflib.get_close_matches(text, known, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    listed = ", ".join(known[:12]) + (", ..." if len(known) > 12 else "")
    raise UserError(f"No clip has {name} = {text!r}.{hint} The values are: {listed or 'none'}.")


def _number(name: str, values: pa.Array | pa.ChunkedArray, text: str) -> pa.Scalar:
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        raise UserError(f"{name!r} does not hold numbers, so compare it with ==, != or `in`.")
    try:
        return pa.scalar(float(_unquote(text)))
    except ValueError:
        raise UserError(f"{name!r} holds numbers, and {text!r} is not one. {EXAMPLE}") from None


def _split(text: str, separator: str) -> list[str]:
    """Split outside quotes."""
    parts, start = [], 0
    for match in re.finditer(rf"{QUOTED}|({separator})", text, re.I):
        if match[1]:
            parts.append(text[start : match.start()])
            start = match.end()
    return [part.strip() for part in [*parts, text[start:]]]


def _unquote(text: str) -> str:
    text = text.strip()
    return text[1:-1] if re.fullmatch(QUOTED, text) else text
