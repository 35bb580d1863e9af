import pytest

from baton import WeightPublisher
from tests.support import models
from tests.support.services import Fleet


@pytest.fixture(scope="package")
def fleet(tool_user, tmp_path_factory):
    """One replica on each engine, with room for four requests. `publish` adds to `models`."""
    with Fleet(tmp_path_factory.mktemp("serving"), tool_user, env={"BATON_HEARTBEAT_SECONDS": "4"}) as fleet:
        options = ("--max-requests", 4, "--default-max-tokens", 6)
        fleet.wait_serving(fleet.add_replica(*options), fleet.add_replica(*options, "--engine", "vllm"))
        fleet.models = {0: models.load(tool_user)}
        with WeightPublisher(fleet.address, "grpc") as publisher:

            def publish(model=None, interrupt="abort"):
                model = model or models.perturbed(fleet.models[0], len(fleet.models))
                fleet.models[publisher.update_weights(model, len(fleet.models), interrupt).version] = model

            fleet.publish = publish
            yield fleet
