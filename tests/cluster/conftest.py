import os
import shutil

import pytest

from tests.cluster.network import Network


@pytest.fixture(scope="module")
def network():
    if os.geteuid() or not shutil.which("ip"):
        pytest.fail("these tests make network namespaces: they need root, and iproute2")
    made = Network()
    yield made
    made.close()
