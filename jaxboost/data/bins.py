"""A table as small integers: the form that learners read."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

MISSING_BIN = 0


@dataclass(frozen=True, eq=False)
class Binning:
    """How each feature's values map to bins. Bin 0 of every feature holds its missing values.

    Numeric feature ``j``: bin ``b >= 1`` holds the values up to and including ``upper[offsets[j] + b]`` that no lower
    bin holds; the last bin's bound is ``inf``. Categorical feature with ``L`` levels: code ``c`` is in bin ``c + 1``,
    and the last bin, ``L + 1``, is for levels that the schema does not know.
    """

    offsets: np.ndarray  # (d + 1,) int64: feature j has offsets[j + 1] - offsets[j] bins, from 2 to 65,536
    upper: np.ndarray  # (offsets[-1],) float64: -inf for bin 0
    is_categorical: np.ndarray  # (d,) bool
    zero_bin: np.ndarray  # (d,) int32: the bin of the value 0, which a sparse table leaves out

    @property
    def n_features(self) -> int:
        return len(self.is_categorical)

    @property
    def n_bins(self) -> np.ndarray:
        return np.diff(self.offsets)


class SparseCodes(NamedTuple):
    """Compressed rows of the entries that are not in their feature's zero bin."""

    indptr: np.ndarray  # (n + 1,) int64
    cells: np.ndarray  # (nnz,) uint32: offsets[feature] + bin, ascending within a row


@dataclass(frozen=True, eq=False)
class Bins:
    """The bin of every entry of a table."""

    binning: Binning
    codes: np.ndarray | SparseCodes  # dense: (d, n) C-ordered, uint8 if no feature has over 256 bins, else uint16

    @property
    def n_rows(self) -> int:
        return len(self.codes.indptr) - 1 if isinstance(self.codes, SparseCodes) else self.codes.shape[1]

    def take(self, rows: np.ndarray) -> "Bins":
        """The rows at the positions ``rows``, with the same binning."""
        if not isinstance(self.codes, SparseCodes):
            return replace(self, codes=self.codes.take(rows, axis=1))
        starts, lengths = self.codes.indptr[rows], np.diff(self.codes.indptr)[rows]
        indptr = np.concatenate([[0], np.cumsum(lengths)])
        entries = np.repeat(starts - indptr[:-1], lengths) + np.arange(indptr[-1])
        return replace(self, codes=SparseCodes(indptr, self.codes.cells[entries]))
