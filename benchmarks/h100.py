"""What an H100 would launch for SL and HMC, from XLA's compiler on a machine that has no GPU.

The compiler needs only a description of the card, and the wheels of the `h100` extra. Nothing runs
and nothing is autotuned, so these are counts and not times. A kernel's bytes are those of its
operands and results, each taken whole.
"""

import argparse
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

import jaxsl

# An H100 SXM with 80 GB, as XLA's GpuDeviceInfoProto describes a card.
_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 85 * 10**9,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{ major: 9 }",
}
_OPTIONS = {
    "xla_gpu_enable_triton_gemm": False,  # only autotuning could choose between it and cuBLAS
    "xla_backend_optimization_level": 0,  # these two save time, and change no launch
    "xla_gpu_disable_gpuasm_optimizations": True,
}
_KERNELS = {"fusion", "custom-call", "copy", "sort"}
_LINE = re.compile(
    r" +(?:ROOT )?(?P<name>%\S+) = (?P<type>\(.*?\)|\S+) (?P<op>[\w-]+)\((?P<rest>.*)"
)


@dataclasses.dataclass
class Block:
    """A stretch of a program. Its counts leave out the blocks inside it.

    Attributes:
        kind: "program"; "counted" for a loop of static length; "while" for any other loop, with its
            test; "switch", whose blocks inside are each a "branch".
        libraries: the routines of cuSOLVER that it calls.
    """

    kind: str
    launches: int = 0
    products: int = 0
    megabytes: float = 0.0
    libraries: set[str] = dataclasses.field(default_factory=set)
    inside: list["Block"] = dataclasses.field(default_factory=list)

    def walk(self) -> Iterator["Block"]:
        yield self
        for block in self.inside:
            yield from block.walk()

    def waits(self) -> float:
        """Return how often one pass can wait for the host. A loop that waits has no bound."""
        inner = [block.waits() for block in self.inside]
        if self.kind == "switch":
            return 1 + max(inner)
        if self.kind == "while" or (self.kind == "counted" and any(inner)):
            return math.inf
        return sum(inner)

    def lines(self, depth: int = 0) -> Iterator[str]:
        counts = f"{self.launches} launches, {self.products} products, {self.megabytes:,.0f} MB"
        yield " ".join([f"{'  ' * depth}{self.kind}: {counts}", *sorted(self.libraries)])
        for block in self.inside:
            yield from block.lines(depth + 1)


def _megabytes(types: str) -> float:
    """Return the size of the arrays in an HLO type. Those of s8 are a library's workspace."""
    arrays = re.findall(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]", types)
    return sum(
        (8 if element == "pred" else int(re.sub(r"\D", "", element)))
        * math.prod(int(size) for size in sizes.split(",") if size)
        / 8e6
        for element, sizes in arrays
        if element != "s8"
    )


def _read(computations: dict[str, str], kind: str, *names: str) -> Block:
    block = Block(kind)
    for name in names:
        lines = [x for x in map(_LINE.match, computations[name].splitlines()) if x]
        sizes = {line["name"]: _megabytes(line["type"]) for line in lines}
        for own, _, op, rest in (line.groups() for line in lines):
            operands, _, attributes = rest.partition(")")
            called = [x for x in re.findall(r"%[\w.-]+", attributes) if x in computations]
            if op == "while":
                loop = "counted" if "known_trip_count" in attributes else "while"
                block.inside.append(_read(computations, loop, *called))
            elif op == "conditional":
                branches = [_read(computations, "branch", x) for x in called]
                block.inside.append(Block("switch", inside=branches))
            elif op in _KERNELS:
                block.launches += 1
                block.products += "__cublas" in attributes and "triangular" not in attributes
                block.megabytes += sum(sizes[x] for x in {own, *re.findall(r"%[\w.-]+", operands)})
                block.libraries.update(re.findall(r"cusolver_([a-z]+)", attributes))
    return block


@functools.cache
def _card() -> jax.sharding.Sharding:
    fields = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    description = f'gpu_device_info {{ {fields} }} platform_name: "CUDA"'
    found = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology="1x1x1"
    )
    return jax.sharding.SingleDeviceSharding(found.devices[0])


def compiled_for_h100(function: Callable[..., Any], *arguments: Any) -> Block:
    """Compile a function for arguments of these shapes and types, and return what it launches."""
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_card()) for x in arguments]
    # AMP lays out its bfloat16 factors for the default device, which here is a CPU.
    as_on_a_gpu = {"platform": lambda: "gpu", "on_one_cpu": lambda: False}
    with mock.patch.multiple("jaxsl.inference.amp", **as_on_a_gpu):
        text = jax.jit(function).lower(*shapes).compile(_OPTIONS).as_text()
    computations = dict(re.findall(r"(?ms)^(?:ENTRY )?(%\S+) [^\n]*\{$(.*?)^\}", text))
    return _read(computations, "program", *re.findall(r"(?m)^ENTRY (%\S+)", text))


def _on_patterns(function: Callable[..., Any], m: int, n: int) -> Block:
    shape = jax.ShapeDtypeStruct
    arguments = shape((2,), "uint32"), shape((m, n), "float32"), shape((m,), "float32")
    return compiled_for_h100(lambda key, x, y: function(key, jaxsl.Instance(x, y)), *arguments)


def stage_of_sl(chains: int, precision: str) -> Block:
    """Return a stage of SL on the README's model, with its iteration as the last block inside."""
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(-2.1))
    program = _on_patterns(
        lambda key, x: jaxsl.localize(key, model, x, chains, precision=precision).weights,
        5005,
        1001,
    )
    (stage,) = (x for x in program.inside if x.kind == "counted" and x.inside)
    stage.inside.sort(key=lambda block: block.products)
    return stage


def move_in(program: Block) -> Block:
    """Return the loop over the moves of HMC: the innermost one around its leapfrog steps."""

    def has_steps(block: Block) -> bool:
        return any(x.kind == "counted" and x.products >= 2 for x in block.walk())

    return [x for x in program.walk() if x.kind == "while" and has_steps(x)][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=8192)
    chains = parser.parse_args().chains
    for precision in ("float32", "bfloat16"):
        print(f"A stage of SL in {precision}", *stage_of_sl(chains, precision).lines(1), sep="\n")
    model = jaxsl.Model(jaxsl.Gaussian(), jaxsl.Logistic())
    program = _on_patterns(lambda key, x: jaxsl.hmc(key, model, x, chains=chains).draws, 569, 30)
    print("A move of HMC, for logistic regression", *move_in(program).lines(1), sep="\n")


if __name__ == "__main__":
    main()
