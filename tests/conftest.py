import gc
import os
import subprocess
import sys

import jax
import jaxtyping
import pytest
from hypothesis import settings
from jax.experimental.compilation_cache import compilation_cache

from tests import shapes

# The tests' programs are short to run, and these take 40% off their compilation. XLA aborts on a
# flag that it does not know, so they are tried first. Set XLA_FLAGS to anything to do without.
QUICK = (
    "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=1 "
    "--xla_llvm_disable_expensive_passes=true"
)
if "XLA_FLAGS" not in os.environ:
    trial = [sys.executable, "-c", "import jax; jax.numpy.zeros(1)"]
    tried = subprocess.run(trial, env=os.environ | {"XLA_FLAGS": QUICK}, capture_output=True)
    os.environ["XLA_FLAGS"] = "" if tried.returncode else QUICK

gc.set_threshold(200_000)  # tracing makes many objects, and little garbage

# Workers and subprocesses share one accelerator.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

jaxtyping.install_import_hook("jaxsl", f"{shapes.__name__}.check")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """ArviZ writes a file on its first import of a day. Workers that do so at once collide."""
    if config.getoption("numprocesses", None):
        subprocess.run([sys.executable, "-c", "import arviz"], capture_output=True)


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory):
    """Most of the time goes into compiling, so workers and their subprocesses share a cache."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    cache = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder / "xla"))
    jax.config.update("jax_compilation_cache_dir", cache)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True)
def no_store(monkeypatch):
    """Stored programs would hide a test's patches. Commands in their own processes use them."""
    monkeypatch.setattr("jaxsl.use_cache", lambda: None)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A list that grows by one for every XLA compilation."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
