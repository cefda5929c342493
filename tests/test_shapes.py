import jax.numpy as jnp
import jaxtyping
import pytest

from jaxsl.patterns.linear_map import patterns_of
from jaxsl.sl.rounding import mend
from tests.cases import binary, small_instance


def test_the_tests_check_annotated_shapes():
    with pytest.raises(jaxtyping.TypeCheckError, match="weights"):
        mend(binary(), patterns_of(small_instance()), jnp.ones(60), 1)
