import importlib.util

import pytest

# A test whose name has one of these in it needs that package.
OPTIONAL = ("cupy", "numba", "pycuda", "jax", "rmm", "lightning")


@pytest.fixture(autouse=True)
def skip_without_its_library(request):
    for name in OPTIONAL:
        if name in request.node.name and importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")
