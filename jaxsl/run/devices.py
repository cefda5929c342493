"""Patterns in units whose squares float32 cannot hold.

Spreading a run over devices, which may belong to several hosts.

The devices form a mesh of (chains, patterns). Only the layout of the arrays is given here, and XLA
splits the pure samplers to match. It also pads the chains, so their number is free.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxsl.backend.compiling import compiled
from jaxsl.backend.hardware import default_device, platform, working_on
from jaxsl.backend.memory import room_for_patterns
from jaxsl.backend.padding import MOST_COPIED, padded_rows
from jaxsl.models.factor import only_signs
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import count
from jaxsl.patterns.linear_map import (
    Fingerprint,
    Patterns,
    arrays_of,
    fingerprint,
    prepared,
    to_device,
)
from jaxsl.stage import Source

# A row's mean square is safe within this factor of 1. The samplers square it again.
_RANGE = 1e12


def _decade(sizes: Any) -> Any:
    return 10.0 ** np.round(np.log10(np.where(sizes > 0, sizes, 1)))


def source_of(
    model: Model,
    instance: Instance,
    put: Callable[[Instance], tuple[Patterns, Fingerprint]] = to_device,
    fetch: Callable[[Any], Any] = jax.device_get,
) -> Source:
    """What a run samples. If only the signs of the stabilities matter, extreme units are left."""
    patterns, fingerprint = put(instance)
    norms, signs = (x[: instance.m] for x in fetch((patterns.norms, patterns.signs)))
    source = Source(model, instance, instance, patterns, absent=signs == 0, fingerprint=fingerprint)
    unsafe = source.absent | (norms > _RANGE) | (norms < 1 / _RANGE)
    if not (unsafe.any() and only_signs(model.factor) and instance.offsets is None):
        return source
    rows = np.asarray(instance.patterns)
    if not rows[unsafe].any():
        return source
    sizes = np.abs(rows).mean(axis=1, dtype=float)
    usual = _decade(np.median(sizes[sizes > 0]))
    far = np.abs(np.log10(_decade(sizes) / usual)) > 3
    scaled = Instance(rows / np.where(far, _decade(sizes), usual)[:, None], instance.labels)
    patterns = put(scaled)[0]
    absent = fetch(patterns.signs)[: instance.m] == 0
    return dataclasses.replace(source, instance=scaled, patterns=patterns, absent=absent)


Devices = int | Sequence[Any] | None
Tree = TypeVar("Tree")


def _by_chain(tree: Tree, mesh: Mesh, chains: int) -> Tree:
    """Split each array that has a row a chain. Modules hold what all chains share."""

    def split(leaf: Any) -> Any:
        if not (eqx.is_array(leaf) and leaf.shape[:1] == (chains,)):
            return leaf
        rest = [PartitionSpec.UNCONSTRAINED] * (leaf.ndim - 1)
        layout = NamedSharding(mesh, PartitionSpec("chains", *rest))
        return jax.lax.with_sharding_constraint(leaf, layout)

    return jax.tree.map(split, tree, is_leaf=lambda node: isinstance(node, eqx.Module))


@functools.partial(compiled, hot=True)
def _call(function: Callable[..., Tree], mesh: Mesh, chains: int, *args: Any) -> Tree:
    return _by_chain(function(*_by_chain(args, mesh, chains)), mesh, chains)


@compiled
def _everywhere(tree: Tree, mesh: Mesh) -> Tree:
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


@dataclasses.dataclass(frozen=True)
class Placement:
    """The devices of a run, and into how many blocks of rows they cut the patterns."""

    devices: tuple[Any, ...]
    pattern_shards: int

    @property
    def several_hosts(self) -> bool:
        return any(device.process_index != jax.process_index() for device in self.devices)

    @property
    def leads(self) -> bool:
        """Whether this process is the one that writes files and shows progress."""
        return self.devices[0].process_index == jax.process_index()

    @property
    def home(self) -> Any:
        """The first of the devices in this process. It has to be the default during a run."""
        return next(x for x in self.devices if x.process_index == jax.process_index())

    @functools.cached_property
    def _mesh(self) -> Mesh | None:
        if self.devices == (default_device(),):
            return None
        return Mesh(np.reshape(self.devices, (-1, self.pattern_shards)), ("chains", "patterns"))

    def put(self, instance: Instance) -> tuple[Patterns, Fingerprint]:
        """The instance on the devices, padded so that its blocks of rows are equal."""
        if self._mesh is None:
            return to_device(instance)
        block_rows = -(-padded_rows(instance.m, instance.n) // self.pattern_shards)
        rows = block_rows * self.pattern_shards
        layout = NamedSharding(self._mesh, PartitionSpec("patterns"))
        if not self.several_hosts and instance.m * instance.n <= MOST_COPIED:
            patterns, checksums = to_device(instance, rows)
            return jax.device_put(patterns, layout), checksums

        def spread(array: Any) -> Array:
            def block(index: Any) -> np.ndarray:
                part = np.asarray(array)[index]
                padded = np.zeros((block_rows, *array.shape[1:]), np.float32)
                padded[: len(part)] = part
                return padded

            return jax.make_array_from_callback((rows, *array.shape[1:]), layout, block)

        return prepared(jax.tree.map(spread, arrays_of(instance)), rows)[0], fingerprint(instance)

    def call(self, chains: int, function: Callable[..., Tree], *args: Any) -> Tree:
        """`function(*args)`, with the rows of this many chains split over the devices."""
        if self._mesh is None:
            return function(*args)
        if platform() == self.home.platform:
            return _call(function, self._mesh, chains, *args)
        # The CPU stands in for devices that have no float64, so each host needs the whole arrays.
        with working_on(self.home):
            args = jax.tree.map(self._whole, args)
        return function(*args)

    def _whole(self, leaf: Any) -> Any:
        assert self._mesh is not None
        is_split = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
        return _everywhere(leaf, self._mesh) if is_split else leaf

    def fetch(self, tree: Tree) -> Tree:
        """The whole of each array, in NumPy, on every host."""
        if self._mesh is not None and self.several_hosts:
            tree = _everywhere(tree, self._mesh)
        leaves, structure = jax.tree.flatten(tree)
        on_cpu = self.devices[0].platform == "cpu"  # where there is no transfer to start early
        found = map(np.asarray, leaves) if on_cpu else jax.device_get(leaves)
        return jax.tree.unflatten(structure, found)

    def check_hosts_agree(self, record: Any, what: str) -> None:
        """Refuse a run that differs between hosts. They would mix up their data, or hang."""
        assert self._mesh is not None
        digest = np.frombuffer(hashlib.sha256(json.dumps(record).encode()).digest(), np.uint8)
        layout = NamedSharding(self._mesh, PartitionSpec(self._mesh.axis_names))
        shape = len(self.devices), digest.size
        digests = self.fetch(jax.make_array_from_callback(shape, layout, lambda _: digest[None]))
        if (digests != digest[None]).any():
            raise ValueError(f"The processes differ in {what}, which must be the same in all.")


def chosen_devices(devices: Devices) -> tuple[Any, ...]:
    """Those that the argument `devices` stands for."""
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
    """Use these devices. By default the patterns are cut only if one device cannot hold them."""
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
