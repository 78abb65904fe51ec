import jax
import pytest

import dlop

# For the sharding tests. It must be set before any test starts JAX.
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(scope="session")
def ops(plugin):
    return lambda name: dlop.jax.register(plugin(name))
