"""Match the values of a categorical column to the levels that it had in training."""

import math
import unicodedata
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from jaxboost.data.tables import quote
from jaxboost.data.values import DATETIME, NOUNS, NUMERIC, Level, as_level, classify, parse

_AMBIGUOUS = -1


def _fold(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


class LevelCoder:
    """Readers type a column by the rows that they see, so the level "7" may come back as 7, and 7 as "7"."""

    def __init__(self, label: str, levels: Sequence[Level]) -> None:
        self._label = label
        self._codes = {level: code for code, level in enumerate(levels)}
        self._all_text = all(isinstance(level, str) for level in levels)
        self._parsed: dict[str, dict[float, int]] = {}

    def __call__(self, value: Any) -> float:
        """The code of ``value``: the number of levels if it is unknown, and NaN if it is missing."""
        level, unknown = as_level(value), len(self._codes)
        if level is None:
            return math.nan
        if level in self._codes or not self._codes:
            return self._codes.get(level, unknown)
        kind, plain = classify(value)
        if kind not in (NUMERIC, DATETIME):
            return self._code_of_text(str(level))
        matches = self._codes_by_value(kind)
        if not matches or matches.get(plain) == _AMBIGUOUS:
            raise ValueError(
                f"Column {self._label!r} had the levels {quote(self._codes)} when the model was fitted, but now it "
                f"holds {NOUNS[kind]} such as {level}, which matches {'several' if matches else 'none'} of them. "
                "Pass the column as it was then, with its levels and not their codes."
            )
        return matches.get(plain, unknown)

    def _code_of_text(self, text: str) -> float:
        number = None if self._all_text else parse(text, NUMERIC)  # among levels that are text, "07" is not "7"
        if number is not None:
            return number if math.isnan(number) else self._codes.get(number, len(self._codes))
        if _fold(text) in self._folded:
            warnings.warn(  # without the value, so that Python shows it once per column
                f"Column {self._label!r} has values that differ from its training levels only in case, spaces or "
                "Unicode form. They count as unseen levels; spell them as in training if they are the same.",
                stacklevel=2,
            )
        return len(self._codes)

    def _codes_by_value(self, kind: str) -> dict[float, int]:
        """The codes of the levels that are, or spell, values of that kind."""
        if kind not in self._parsed:
            codes: dict[float, int] = {}
            for level, code in self._codes.items():
                value = parse(level, kind) if isinstance(level, str) else level if kind == NUMERIC else None
                if value is not None and not math.isnan(value):
                    codes[value] = _AMBIGUOUS if value in codes else code
            self._parsed[kind] = codes
        return self._parsed[kind]

    @cached_property
    def _folded(self) -> set[str]:
        return {_fold(level) for level in self._codes if isinstance(level, str)}
