import pytest

from tests.support.services import Fleet


@pytest.fixture(scope="package")
def shared_fleet(llama, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), llama).with_replicas(1) as fleet:
        yield fleet
