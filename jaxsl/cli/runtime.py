"""Where a command runs: its devices, and other hosts."""

import dataclasses
import os
import sys
from typing import Annotated

from jaxsl.cli.options import option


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
        sys.stdout = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)  # noqa: SIM115
        os.dup2(2, 1)
        # Only process 0 would write the cache. Without a shared folder, the others would then
        # compile alone on the next run, and wait for ever for its share of a GPU's autotuning.
        jax.config.update("jax_enable_compilation_cache", False)
        jax.distributed.initialize(*by_hand)
        return jax.process_index() == 0
