"""What the programs read: the shapes that they are compiled for, and the arrays that may change without compiling.

A *lane* is one of the sums that a histogram keeps: the Hessian's entries, K gradients, and the number of rows if
``min_samples_leaf`` needs it. A *word* is two int32 lanes in one int64, so that one add serves both. A *cell* is one
bin of one feature. A *band* is a run of features of one kind whose bins are padded to one width.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxboost.data.bins import Binning
from jaxboost.learner.interface import Array, TreeSpec
from jaxboost.learner.xla.placement import Placement

_SPARE_CELLS = 4096  # padding a band to the next width is worth this many empty cells, since each band is compiled
_SPARE_WORDS = 2**18  # and padding a level with empty nodes is worth this many, since each width is compiled


class Band(NamedTuple):
    is_categorical: bool
    width: int
    n_features: int


@dataclass(frozen=True)
class Plan:
    """All that the programs are specialised on. Learners with equal plans and row counts share them."""

    placement: Placement
    bands: tuple[Band, ...]
    n_outputs: int
    full_hessian: bool
    max_depth: int
    is_counted: bool
    random_thresholds: int
    n_category_words: int

    @property
    def n_hessians(self) -> int:
        k = self.n_outputs
        return k * (k + 1) // 2 if self.full_hessian else k

    @property
    def n_lanes(self) -> int:
        return self.n_hessians + self.n_outputs + self.is_counted

    @property
    def n_words(self) -> int:
        return (self.n_lanes + 1) // 2

    @property
    def n_cells(self) -> int:
        return sum(band.width * band.n_features for band in self.bands)

    @property
    def words_at_once(self) -> int:
        """The size of a temporary array: what fits a CPU's cache, or keeps a GPU busy."""
        return 2**17 if self.placement.devices[0].platform == "cpu" else 2**24

    def width(self, depth: int) -> int:
        """The number of histograms at a depth. Levels share widths, and the surplus stays empty."""
        width = 2 ** (self.max_depth - 1)
        while width // 4 >= max(2**depth, 2) and width * self.n_cells * self.n_words > _SPARE_WORDS:
            width //= 4
        return width


class Features(NamedTuple):
    """Arrays are (d,), in the table's order, unless a comment says otherwise."""

    in_bands: Array  # the features in the order of the bands
    position: Array  # in that order
    first_cell: Array
    n_values: Array  # the last bin
    is_categorical: Array
    usable: Array
    monotone: Array  # or None
    interactions: Array  # (sets, d), or None


class Rules(NamedTuple):
    """The numbers that hold for one tree. `Derivatives` and `TreeSpec` explain most of them."""

    unit: Array  # (hessians + K,): what the integer 1 stands for in each lane
    reg_lambda: Array
    reg_alpha: Array
    gamma: Array
    min_child_weight: Array
    row_hess: Array
    noise_gain: Array
    seed: Array
    min_samples_leaf: Array
    center_thresholds: Array
    # None where the setting has no effect, so that it is not compiled.
    split_noise: Array | None
    colsample_bytree: Array | None
    colsample_bynode: Array | None


def lay_out(binning: Binning, spec: TreeSpec, placement: Placement) -> tuple[Plan, Features]:
    n_bins, is_categorical = binning.n_bins, binning.is_categorical
    widths = 1 << np.ceil(np.log2(n_bins)).astype(np.int64)
    for kind in (is_categorical, ~is_categorical):
        distinct = np.unique(widths[kind])
        for width, wider in zip(distinct[:-1], distinct[1:], strict=True):
            members = kind & (widths == width)
            if (wider - n_bins[members]).sum() <= _SPARE_CELLS:
                widths[members] = wider
    in_bands = np.lexsort((widths, is_categorical))
    first_cell = np.empty(len(widths), np.int32)
    first_cell[in_bands] = np.cumsum(widths[in_bands]) - widths[in_bands]
    kinds, sizes = np.unique(np.c_[is_categorical, widths], axis=0, return_counts=True)
    plan = Plan(
        placement=placement,
        bands=tuple(Band(bool(kind), int(width), int(size)) for (kind, width), size in zip(kinds, sizes, strict=True)),
        n_outputs=spec.n_outputs,
        full_hessian=spec.full_hessian,
        max_depth=spec.max_depth,
        is_counted=spec.min_samples_leaf > 1,
        random_thresholds=spec.random_thresholds,
        n_category_words=-(-int(widths[is_categorical].max(initial=0)) // 32),
    )
    usable = np.ones(len(widths), bool) if spec.features is None else spec.features
    if spec.interactions is not None:
        usable = usable & spec.interactions.any(0)
    numbers = np.array([in_bands, np.argsort(in_bands), first_cell, n_bins - 1], np.int32)
    return plan, Features._make([*numbers, is_categorical, usable, spec.monotone, spec.interactions])
