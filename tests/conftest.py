import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import forks, models, simulated_card

# Every process of a test shares two cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
torch.set_num_threads(1)
if simulated_card.has_official_wheel() and not torch.cuda.is_available():
    simulated_card.activate()
forks.enable()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# These start first, so that no worker is left alone with one of them at the end.
LONGEST_FIRST = [
    "tests/launcher/test_train.py",
    "tests/fleet/test_failures.py",
    "tests/serving/api",
    "tests/fleet/test_scenario.py",
    "tests/rollout/test_engine_contract.py",
    "tests/fleet/test_chaos.py",
    "tests/trainer/rollouts/environments",
    "tests/trainer/backend/test_ranks.py",
    "tests/trainer/test_loop.py",
    "tests/launcher",
    "tests/fleet",
    "tests/weights",
]


def _group_of(item):
    """Where its widest shared fixture lives, and the engine if that fixture is made once for each."""
    fixtures = [each[-1] for each in item._fixtureinfo.name2fixturedefs.values()]
    if not (shared := [each for each in fixtures if each.scope in ("package", "module", "class")]):
        return None
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    on_vllm = any(isinstance(value := parameters.get(each.argname), str) and value == "vllm" for each in shared)
    return min((each.baseid for each in shared), key=len) + "-vllm" * on_vllm


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share a fleet or an engine run in a row in one worker, so that it is started once."""
    if not simulated_card.is_active():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("card")])
        items[:] = [item for item in items if not item.get_closest_marker("card")]
    groups = {item: _group_of(item) for item in items}
    for item, group in groups.items():
        if group:
            item.add_marker(pytest.mark.xdist_group(group))
    yield
    first_seen = {}

    def place(item):
        rank = next((at for at, path in enumerate(LONGEST_FIRST) if item.nodeid.startswith(path)), len(LONGEST_FIRST))
        return first_seen.setdefault(groups[item] or item, (rank, len(first_seen)))

    items.sort(key=place)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        wanted, found = mark.args[0] if mark.args else 1, torch.cuda.device_count()
        if found < wanted:
            pytest.skip(f"needs {wanted} CUDA devices, found {found}")


@pytest.fixture(scope="session", autouse=True)
def _no_outside_connection(tmp_path_factory):
    """On the simulated card, the run fails if any of its processes asked for another machine."""
    attempts = tmp_path_factory.mktemp("network") / "attempts"
    attempts.touch()
    os.environ[simulated_card.network.ATTEMPTS] = str(attempts)
    yield
    assert not attempts.read_text()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny Llama with tied embeddings."""
    return models.save_tiny("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return models.save_tiny("qwen3", tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def qwen3_moe(tmp_path_factory):
    return models.save_tiny("qwen3_moe", tmp_path_factory.mktemp("qwen3_moe"))


@pytest.fixture(scope="session")
def tool_user(tmp_path_factory):
    """A tiny Llama whose chat template knows tools."""
    return models.save_tiny("llama", tmp_path_factory.mktemp("tool_user"), models.TOOL_TEMPLATE)
