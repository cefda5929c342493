"""What the command sets up before JAX runs: the compilation cache, and other hosts."""

import dataclasses
import os
import sys
from pathlib import Path
from typing import Annotated

import platformdirs

from jaxsl.cli.options import option

# Past this many bytes, the programs that were used longest ago are dropped.
_CACHE_BYTES = 1_000_000_000


def keep_compilations() -> None:
    """Store every compiled program on disk, so that a repeated command compiles nothing."""
    import jax

    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        folder = Path(platformdirs.user_cache_dir("jaxsl"))
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that will be run
        except OSError:
            return
        if not os.access(folder, os.W_OK):
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)


@dataclasses.dataclass(frozen=True)
class DeviceFlags:
    """Where a run takes place."""

    devices: Annotated[int | None, option("Devices", "How many to use; all by default.")] = None
    pattern_shards: Annotated[
        int | None, option("Devices", "Blocks of patterns; by default, as few as fit.")
    ] = None
    distributed: Annotated[
        bool,
        option("Devices", "Join the other processes of a Slurm, MPI or TPU job.", "--distributed"),
    ] = False
    coordinator: Annotated[
        str | None, option("Devices", "HOST:PORT of process 0, to join processes by hand.")
    ] = None
    processes: Annotated[int | None, option("Devices", "How many join it.")] = None
    process_id: Annotated[int | None, option("Devices", "Which this one is, from 0.")] = None

    def join(self) -> bool:
        """Connect to the other processes, if any. Returns whether this one writes and prints."""
        import jax

        by_hand = self.coordinator, self.processes, self.process_id
        if not self.distributed and by_hand == (None,) * 3:
            return True
        if not self.distributed and None in by_hand:
            raise ValueError("--coordinator, --processes and --process-id go together.")
        if None not in by_hand and not 0 <= (self.process_id or 0) < (self.processes or 0):
            raise ValueError("--process-id must be at least 0, and less than --processes.")
        if self.devices is not None:
            raise ValueError("Several processes use all their devices, so leave out --devices.")
        # The library that connects CPUs chatters on descriptor 1, which is for the answer alone.
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")
        os.dup2(2, 1)
        jax.distributed.initialize(*by_hand)
        return jax.process_index() == 0
