import pytest
from harness.skips import require_package

# A test whose name has one of these in it needs that package.
OPTIONAL = ("cupy", "numba", "pycuda", "jax", "rmm", "lightning")


@pytest.fixture(autouse=True)
def skip_without_its_library(request):
    for name in OPTIONAL:
        if name in request.node.name:
            require_package(name)
