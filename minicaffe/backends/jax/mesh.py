"""Devices that train together, on one host or several. XLA does all the communicating."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from minicaffe.backends.ops import Array

AXIS = "replica"
Tree = Any  # arrays, in tuples, lists and dicts


class OneDevice:
    """A lone device. A *shared* array is the same on every device; of an *own* array, each has its own."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.devices = devices  # those of this process

    def compile(self, function: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]) -> Callable[..., Any]:
        """`function` takes shared, donated shared, and own arrays. It gives shared and own ones."""
        here = jax.sharding.make_single_device_sharding(self.devices[0])
        return jax.jit(function, in_shardings=here, out_shardings=here, donate_argnums=1)

    # Within such a function

    def mean(self, tree: Tree) -> Tree:
        return tree

    def gather(self, x: Array) -> Array:
        """Every device's `x`, stacked."""
        return x[None]

    # Around it

    def share(self, x: Array) -> Array:
        return x

    def join(self, trees: Sequence[Tree]) -> Tree:
        """Own arrays, from those of each of this process's devices."""
        return trees[0]

    def part(self, tree: Tree, device: int = 0) -> Tree:
        """The reverse, for one device."""
        return tree


class DeviceMesh(OneDevice):
    """Own arrays have a first axis that is split among the devices."""

    def __init__(self, devices: Sequence[Any]) -> None:
        super().__init__(devices)
        ids = np.array([device.id for device in devices])
        if jax.process_count() > 1:
            ids = multihost_utils.process_allgather(ids).ravel()
        by_id = {device.id: device for device in jax.devices()}
        self.mesh = Mesh(np.array([by_id[number] for number in ids.tolist()]), (AXIS,))
        self._shared = NamedSharding(self.mesh, PartitionSpec())
        self._own = NamedSharding(self.mesh, PartitionSpec(AXIS))

    def compile(self, function: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]) -> Callable[..., Any]:
        def on_one(shared: Tree, donated: Tree, own: Tree) -> tuple[Tree, Tree]:
            shared, own = function(shared, donated, jax.tree.map(lambda x: x[0], own))
            return shared, jax.tree.map(lambda x: x[None], own)

        shared, own = self._shared.spec, self._own.spec
        specs: dict[str, Any] = {"in_specs": (shared, shared, own), "out_specs": (shared, own)}
        return jax.jit(jax.shard_map(on_one, mesh=self.mesh, check_vma=False, **specs), donate_argnums=1)

    def mean(self, tree: Tree) -> Tree:
        return lax.pmean(tree, AXIS)

    def gather(self, x: Array) -> Array:
        return lax.all_gather(x, AXIS)

    def share(self, x: Array) -> Array:
        if getattr(x, "sharding", None) == self._shared:
            return x
        copies = [jax.device_put(x, device) for device in self.devices]
        return jax.make_array_from_single_device_arrays(x.shape, self._shared, copies)

    def join(self, trees: Sequence[Tree]) -> Tree:
        def stack(*parts: Array) -> Array:
            rows = [jax.device_put(x[None], device) for x, device in zip(parts, self.devices)]
            return jax.make_array_from_single_device_arrays(
                (self.mesh.size, *parts[0].shape), self._own, rows
            )

        return jax.tree.map(stack, *trees)

    def part(self, tree: Tree, device: int = 0) -> Tree:
        def row(x: Array) -> Array:
            return next(s.data for s in x.addressable_shards if s.device == self.devices[device])[0]

        return jax.tree.map(row, tree)
