"""Everything about the rows except their features."""

from dataclasses import dataclass, field, fields

import numpy as np


@dataclass(frozen=True, eq=False)
class Targets:
    """Checked per-row arrays, all of length n. Floats are float64; integers and booleans in ``y`` are int64."""

    y: np.ndarray  # (n, ...); a single column is (n,)
    weight: np.ndarray | None = None  # (n,) finite, >= 0
    offset: np.ndarray | None = None  # (n,) or (n, K), finite
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # (n, ...) float64, int64 or bool
    group: np.ndarray | None = None  # (n,) int64 codes >= 0, in any order, not always consecutive
    group_weight: np.ndarray | None = None  # (n,) the weight of each row's group
    cluster: np.ndarray | None = None  # (n,) int64 codes >= 0 of rows that no automatic split separates
    position: np.ndarray | None = None  # (n,) each row's position in the user's input, if rows were taken from it

    def __len__(self) -> int:
        return len(self.y)

    @property
    def first_y(self) -> np.ndarray:
        """(n,): the first number of each row's y."""
        return self.y.reshape(len(self), np.prod(self.y.shape[1:], dtype=int))[:, 0]

    def take(self, rows: np.ndarray) -> "Targets":
        """The rows at the positions ``rows``."""
        columns = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "extras"}
        taken = {name: column[rows] for name, column in columns.items() if column is not None}
        taken.setdefault("position", rows)
        return Targets(**taken, extras={name: column[rows] for name, column in self.extras.items()})
