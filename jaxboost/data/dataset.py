"""A table with its targets: checked once, binned once."""

import copy
import sys
from collections.abc import Callable, Iterable
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from jaxboost.data import columns
from jaxboost.data.bins import Binning, Bins
from jaxboost.data.coding import assign_bins
from jaxboost.data.edges import MAX_BIN, find_binning
from jaxboost.data.inference import Gather, infer_schema
from jaxboost.data.schema import Feature, Schema
from jaxboost.data.tables import Table, read_table, take_rows
from jaxboost.data.targets import Targets
from jaxboost.data.values import Level

Assign = Callable[[Any, Binning], Bins]

_THREADED_ENTRIES = 2**16  # below this, handing work to a thread costs more than it saves


def _target(name: str, doc: str) -> Any:
    return property(lambda self: getattr(self.targets, name), doc=doc)


def _alone(value: Any) -> list[Any]:
    return [value]


class Dataset:
    """Features, targets and the other per-row arguments, matched by position.

    It keeps its bins, so a second fit does not bin again. ``X`` is not copied: do not change it afterwards.

    Args:
        X: a NumPy or JAX array, a SciPy sparse matrix, or a pandas, Polars or Arrow table.
        y: the targets, of shape ``(n, ...)``.
        weight: a weight per row. A row of weight 0 counts as absent.
        offset: ``(n,)`` or ``(n, K)``, added to the raw score.
        extras: a dict or a table of further columns, which the loss gets by name.
        group: one id per row, in any order, for a loss with ``scope="group"``.
        group_weight: a dict from group ids to weights.
        cluster: one id per row; no automatic split separates the rows of one id. Default: ``group``.
    """

    y = _target("y", "The targets, as float64 or int64.")
    weight = _target("weight", "The row weights, or None.")
    offset = _target("offset", "The offsets, or None.")
    extras = _target("extras", "The extra columns, by name.")
    group = _target("group", "Each row's position in `group_ids`, or None.")
    group_weight = _target("group_weight", "The weight of each row's group, or None.")
    cluster = _target("cluster", "Each row's position in `cluster_ids`, or None.")

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        weight: Any = None,
        offset: Any = None,
        extras: Any = None,
        group: Any = None,
        group_weight: Any = None,
        cluster: Any = None,
    ) -> None:
        self._X = X
        self._binned: dict[Any, tuple[Schema, Bins]] = {}
        self._last_like: tuple[Schema, Bins] | None = None
        self.group_ids: list[Level] | None = None
        self.cluster_ids: list[Level] | None = None
        is_shard = "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
        try:
            n = self._table.shape[0]
            if group is not None:
                group, self.group_ids = columns.read_ids(group, "group", n)
            if group_weight is not None:
                if self.group_ids is None:
                    raise ValueError("group_weight was given without group. Pass each row's group id as group.")
                group_weight = columns.read_group_weight(group_weight, group, self.group_ids)
            cluster, self.cluster_ids = (
                (group, self.group_ids) if cluster is None else columns.read_ids(cluster, "cluster", n)
            )
            self.targets = Targets(
                y=columns.read_y(y, n),
                weight=columns.read_weight(weight, n),
                offset=columns.read_offset(offset, n),
                extras=columns.read_extras(extras, n),
                group=group,
                group_weight=group_weight,
                cluster=cluster,
            )
        except (TypeError, ValueError) as error:
            if not is_shard:
                raise
            self._fault = error
        if not is_shard:  # which may be empty
            self.require_rows()

    @cached_property
    def targets(self) -> Targets:
        """Under ``jax.distributed``, bad input is raised at its first use, where `train` can tell the others."""
        raise self._fault

    def require_rows(self, gather: Gather = _alone, name: str = "X") -> None:
        """Refuse it unless some process has a row that counts."""
        n_rows, n_weighted = np.sum(gather((len(self), self._weighted_rows()[1])), axis=0)
        if n_rows == 0:
            raise ValueError(f"{name} has no rows, but at least one is required.")
        if n_weighted == 0:
            raise ValueError("Every row's weight is zero, but at least one weight must be positive.")

    @property
    def X(self) -> Any:
        """The features, as they were given."""
        return self._X

    def __len__(self) -> int:
        return len(self.targets)

    def __repr__(self) -> str:
        given = [name for name in ("weight", "offset", "group", "group_weight") if getattr(self, name) is not None]
        given += ["cluster"] * (self.cluster is not None and not np.array_equal(self.cluster, self.group))
        given += [f"extras={list(self.extras)}"] * bool(self.extras)
        return f"Dataset({', '.join([f'{len(self):,} rows', f'{self._table.shape[1]:,} features', *given])})"

    def take(self, rows: Any) -> "Dataset":
        """The rows at the given positions, or where a boolean mask is true, with all that belongs to them."""
        rows = rows if isinstance(rows, slice) else np.asarray(rows, None if len(rows) else np.int64)
        rows = np.arange(len(self))[rows]
        taken = copy.copy(self)
        vars(taken).pop("_table", None)
        taken._X, taken.targets = take_rows(self._X, rows), self.targets.take(rows)
        taken._binned, taken._last_like = {}, None
        return taken

    def binned(
        self,
        max_bin: int = 255,
        categorical_features: Any = None,
        n_threads: int = 1,
        schema: Schema | None = None,
        gather: Gather | None = None,
        assign: Assign | None = None,
    ) -> tuple[Schema, Bins]:
        """The schema and the bins for training. Rows of weight 0 get bins, but have no say in either.

        Args:
            max_bin: the most bins for the values of a numeric feature; missing values get one more.
            categorical_features: further columns to take as categories, by name, by position or as a mask.
            n_threads: has no effect on the result.
            schema: one to use instead of inferring it, which settles the categorical features too.
            gather: returns every process's value of its argument, so that all agree on the result. Such a result is
                not kept, since it depends on the other processes.
            assign: looks up the bins of ``X`` as it was given, if that is a matrix of plain floats.
        """
        if isinstance(max_bin, bool) or not isinstance(max_bin, Integral) or not 2 <= max_bin <= MAX_BIN:
            raise ValueError(f"max_bin must be a whole number from 2 to {MAX_BIN}, but it is {max_bin!r}.")
        categorical = _as_keys(categorical_features)
        if gather is not None:
            return self._bin(int(max_bin), categorical, n_threads, schema, gather, assign)
        key = (max_bin, assign, schema or tuple(map(repr, categorical)))  # repr tells the mask True from the position 1
        if key not in self._binned:
            self._binned[key] = self._bin(int(max_bin), categorical, n_threads, schema, _alone, assign)
        return self._binned[key]

    def binned_like(self, schema: Schema, binning: Binning, n_threads: int = 1) -> Bins:
        """The bins of these rows under another table's schema and binning, as for validation."""
        last = self._last_like
        if last is None or last[0] is not schema or last[1].binning is not binning:
            bins = assign_bins(self._encoded(schema), len(self), binning, self._threads(n_threads))
            last = self._last_like = schema, bins
        return last[1]

    @cached_property
    def _table(self) -> Table:
        return read_table(self._X)

    def _bin(
        self,
        max_bin: int,
        categorical: list[Any],
        n_threads: int,
        schema: Schema | None,
        gather: Gather,
        assign: Assign | None,
    ) -> tuple[Schema, Bins]:
        self.require_rows(gather)
        rows, n_rows = self._weighted_rows()
        if schema is None:
            table, first = self._table, gather(self._table.names)[0]
            if table.names != first and sorted(table.names or ()) == sorted(first or ()):
                table = read_table(self._X, first)
            schema = infer_schema(table, rows, categorical, gather)
        data, n_threads = self._encoded(schema), self._threads(n_threads)
        binning = find_binning(data, rows, n_rows, schema, max_bin, n_threads, gather)
        if assign is not None and isinstance(data, np.ndarray):
            return schema, assign(self._X, binning)
        return schema, assign_bins(data, len(self), binning, n_threads)

    def _encoded(self, schema: Schema) -> Any:
        """A float matrix, CSR, or a list of features, with no copy of the whole table."""
        table = self._table
        if table.names and schema.names and table.names != schema.names:
            table = read_table(self._X, schema.names)
        data = schema.encode_lazily(table)
        if isinstance(data, np.ndarray) and data.dtype not in (np.float32, np.float64):
            return [Feature(column) for column in data.T]
        return data

    def _weighted_rows(self) -> tuple[np.ndarray | None, int]:
        """The positions of the rows whose weight is not 0, or None if that is all of them; and their number."""
        masks = [weight > 0 for weight in (self.weight, self.group_weight) if weight is not None]
        if all(mask.all() for mask in masks):
            return None, len(self)
        rows = np.flatnonzero(np.logical_and.reduce(masks))
        return rows, len(rows)

    def _threads(self, n_threads: int) -> int:
        return n_threads if len(self) * self._table.shape[1] >= _THREADED_ENTRIES else 1


def _as_keys(keys: Any) -> list[Any]:
    if keys is None:
        return []
    if hasattr(keys, "tolist"):
        keys = keys.tolist()
    return list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
