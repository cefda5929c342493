"""The devices of a run, which may belong to several hosts, and the layout of arrays on them.

The devices form a mesh with the axes (chains, patterns). This module gives only the layout of the
arrays, and XLA splits the pure samplers to match it. XLA also pads the chains, so their number need
not divide by that of the devices.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxsl.backend.compiling import compiled
from jaxsl.backend.hardware import default_device, platform, room_for_patterns, working_on
from jaxsl.backend.padding import MOST_COPIED, padded_rows
from jaxsl.models.instance import Instance
from jaxsl.models.parameters import count
from jaxsl.patterns.linear_map import (
    Fingerprint,
    Patterns,
    arrays_of,
    fingerprint,
    prepared,
    to_device,
)

Devices = int | Sequence[jax.Device] | None
Tree = TypeVar("Tree")


def _by_chain(tree: Tree, mesh: Mesh, chains: int) -> Tree:
    """Split each array with a row for each chain, except in Modules, which all chains share."""

    def split(leaf: PyTree) -> PyTree:
        if not (eqx.is_array(leaf) and leaf.shape[:1] == (chains,)):
            return leaf
        rest = [PartitionSpec.UNCONSTRAINED] * (leaf.ndim - 1)
        layout = NamedSharding(mesh, PartitionSpec("chains", *rest))
        return jax.lax.with_sharding_constraint(leaf, layout)

    return jax.tree.map(split, tree, is_leaf=lambda node: isinstance(node, eqx.Module))


@functools.partial(compiled, hot=True)
def _call(function: Callable[..., Tree], mesh: Mesh, chains: int, *args: PyTree) -> Tree:
    """Call a function with its arguments and its results split by chain."""
    return _by_chain(function(*_by_chain(args, mesh, chains)), mesh, chains)


@compiled
def _everywhere(tree: Tree, mesh: Mesh) -> Tree:
    """Return the tree with a whole copy of each array on every device."""
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


@dataclasses.dataclass(frozen=True)
class Placement:
    """The devices of a run, and the number of blocks of rows into which they cut the patterns."""

    devices: tuple[jax.Device, ...]
    pattern_shards: int = 1

    @property
    def several_hosts(self) -> bool:
        """Whether some of the devices belong to another process."""
        return any(device.process_index != jax.process_index() for device in self.devices)

    @property
    def leads(self) -> bool:
        """Whether this process is the one that writes files and shows progress."""
        return self.devices[0].process_index == jax.process_index()

    @property
    def home(self) -> jax.Device:
        """The first device of this process, which has to be JAX's default during a run."""
        return next(x for x in self.devices if x.process_index == jax.process_index())

    @functools.cached_property
    def _mesh(self) -> Mesh | None:
        """The mesh of the devices, or None if the run has only the default device."""
        if self.devices == (default_device(),):
            return None
        return Mesh(np.reshape(self.devices, (-1, self.pattern_shards)), ("chains", "patterns"))

    def put(self, instance: Instance, rows: int | None = None) -> tuple[Patterns, Fingerprint]:
        """Put the patterns on the devices, and return them with the checksums of the instance.

        On the default device alone they are padded to so many `rows`, by default `padded_rows`. On
        a mesh they are padded until its blocks of rows are equal.
        """
        if self._mesh is None:
            return to_device(instance, rows)
        block_rows = -(-padded_rows(instance.m, instance.n) // self.pattern_shards)
        rows = block_rows * self.pattern_shards
        layout = NamedSharding(self._mesh, PartitionSpec("patterns"))
        if not self.several_hosts and instance.m * instance.n <= MOST_COPIED:
            patterns, checksums = to_device(instance, rows)
            return jax.device_put(patterns, layout), checksums

        def spread(array: Array | np.ndarray) -> Array:
            def block(index: tuple[slice, ...] | None) -> np.ndarray:
                part = np.asarray(array)[index]
                padded = np.zeros((block_rows, *array.shape[1:]), np.float32)
                padded[: len(part)] = part
                return padded

            return jax.make_array_from_callback((rows, *array.shape[1:]), layout, block)

        return prepared(jax.tree.map(spread, arrays_of(instance)), rows)[0], fingerprint(instance)

    def split(self, function: Callable[..., Tree], chains: int) -> Callable[..., Tree]:
        """Return a compiled function in the form that splits so many chains over the devices."""
        if self._mesh is None:
            return function
        if platform() == self.home.platform:
            return functools.partial(_call, function, self._mesh, chains)
        # The CPU stands in for devices that have no float64, so each host needs the whole arrays.
        return lambda *args: function(*jax.tree.map(self._whole, args))

    def _whole(self, leaf: PyTree) -> PyTree:
        """Return a leaf with all of its rows on this host."""
        if self._mesh is None or not isinstance(leaf, jax.Array) or leaf.is_fully_addressable:
            return leaf
        with working_on(self.home):
            return _everywhere(leaf, self._mesh)

    def fetch(self, tree: PyTree) -> PyTree:
        """Return the tree with the whole of each array in NumPy, on every host."""
        if self._mesh is not None and self.several_hosts:
            tree = _everywhere(tree, self._mesh)
        leaves, structure = jax.tree.flatten(tree)
        on_cpu = self.devices[0].platform == "cpu"  # A CPU has no transfer to start early.
        found = map(np.asarray, leaves) if on_cpu else jax.device_get(leaves)
        return jax.tree.unflatten(structure, found)

    def check_hosts_agree(self, record: object, what: str) -> None:
        """Raise ValueError unless all hosts give the same record of JSON values.

        Hosts that ran different problems would mix up their data, or hang. `what` describes the
        record for the message.
        """
        assert self._mesh is not None
        digest = np.frombuffer(hashlib.sha256(json.dumps(record).encode()).digest(), np.uint8)
        layout = NamedSharding(self._mesh, PartitionSpec(self._mesh.axis_names))
        shape = len(self.devices), digest.size
        digests = self.fetch(jax.make_array_from_callback(shape, layout, lambda _: digest[None]))
        if (digests != digest[None]).any():
            raise ValueError(f"The processes differ in {what}, which must be the same in all.")


def chosen_devices(devices: Devices) -> tuple[jax.Device, ...]:
    """Return the devices that a value of the argument `devices` stands for."""
    present = jax.devices()
    if devices is None:
        default = jax.config.jax_default_device  # type: ignore[attr-defined]
        if default is None:
            return tuple(present)
        return tuple(jax.devices(default)) if isinstance(default, str) else (default,)
    if not isinstance(devices, Sequence):
        if count("devices", devices) > len(present):
            raise ValueError(f"{devices} devices were asked for, and JAX finds {len(present)}.")
        local = jax.local_devices()
        return tuple((local if devices <= len(local) else present)[:devices])
    if not devices or not all(isinstance(device, jax.Device) for device in devices):
        raise TypeError(f"devices must be a number or a list from jax.devices(), not {devices!r}.")
    return tuple(dict.fromkeys(devices))


def place(instance: Instance, devices: Devices, pattern_shards: int | None) -> Placement:
    """Return the placement on these devices. By default it cuts the patterns only to fit them."""
    chosen = chosen_devices(devices)
    local = [device for device in chosen if device.process_index == jax.process_index()]
    if not local:
        raise ValueError("None of these devices belongs to this process.")
    divisors = [k for k in range(1, len(chosen) + 1) if len(chosen) % k == 0]
    if pattern_shards is not None:
        if count("pattern_shards", pattern_shards) not in divisors:
            raise ValueError(
                f"pattern_shards must divide the number of devices, {len(chosen)}, "
                f"and {pattern_shards} does not."
            )
        return Placement(chosen, int(pattern_shards))
    size, room = 4 * instance.m * instance.n, room_for_patterns(local[0])
    for shards in divisors:
        if size <= shards * room:
            return Placement(chosen, shards)
    raise MemoryError(
        f"The patterns take {size / 1e9:,.1f} GB, and the {len(chosen)} devices have room for "
        f"{len(chosen) * room / 1e9:,.1f} GB of them."
    )
