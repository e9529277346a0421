"""Which devices hold an array: rows are padded and dealt out in equal runs, and all else is on every device."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

AXIS = "rows"
BY_ROWS, WHOLE = PartitionSpec(AXIS), PartitionSpec()


def resized(array: jax.Array, length: int) -> jax.Array:
    """The array cut, or padded with zeros, to a length."""
    return jnp.pad(array[:length], [(0, max(length - len(array), 0))] + [(0, 0)] * (array.ndim - 1))


@dataclass(frozen=True)
class Placement:
    """One or more devices of this process. Use it with 64-bit types enabled."""

    devices: tuple[Any, ...]

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (AXIS,), axis_types=(AxisType.Auto,))

    @cached_property
    def by_rows(self) -> NamedSharding:
        return NamedSharding(self.mesh, BY_ROWS)

    @cached_property
    def whole(self) -> NamedSharding:
        return NamedSharding(self.mesh, WHOLE)

    def size(self, n_rows: int) -> int:
        """The length of an array of rows. Padding adds about 3% at most, and lets similar sizes share programs."""
        each = max(1, -(-n_rows // len(self.devices)))
        step = max(256, 1 << max(0, each.bit_length() - 6))
        return -(-each // step) * step * len(self.devices)

    def put(self, tree: Any) -> Any:
        """Copy arrays to every device."""
        return jax.device_put(tree, self.whole)

    def put_rows(self, array: Any, size: int, axis: int = 0) -> jax.Array:
        """Deal out rows, after padding them with zeros if there are fewer than ``size``."""
        if getattr(array, "sharding", None) == self.by_rows:
            return array
        if array.shape[axis] < size:
            padding = [(0, (size - length) * (i == axis)) for i, length in enumerate(array.shape)]
            array = array.__array_namespace__().pad(array, padding)
        return jax.device_put(array, NamedSharding(self.mesh, PartitionSpec(*[None] * axis, AXIS)))

    def keep_by_rows(self, tree: Any) -> Any:
        """Inside a program: deal these arrays out by rows."""
        return jax.lax.with_sharding_constraint(tree, self.by_rows)

    def keep_whole(self, tree: Any) -> Any:
        """Inside a program: have all of these arrays on every device."""
        return jax.lax.with_sharding_constraint(tree, self.whole)
