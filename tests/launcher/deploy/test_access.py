"""Keys and TLS on a whole running fleet. Every route and RPC is found from the services themselves."""

import asyncio
import re
import ssl
import subprocess

import grpc
import httpx
import pytest
import trustme

from baton import BatonError, RolloutClient, TrainerClient, WeightPublisher
from baton.runtime.access import Keys, Scope, keys_withheld
from baton.v1 import coordinator_pb2, rollout_pb2, trainer_pb2, weights_pb2
from baton_launcher.config.run_config import load_config
from baton_launcher.deploy.lifetime import own_environment
from baton_launcher.deploy.run_files import require_keys
from tests.support import forks, models
from tests.support.runs import Launch, write_config
from tests.support.services import HTTP, parse_announcement

KEYS = {"generation": "for-generation", "control": "for-control"}
EITHER = set(KEYS)
# Who may call what. None is anybody; whatever is not listed is for control alone.
ALLOWED = {
    **dict.fromkeys(["/", "/health", "/openapi.json", "Health/Check", "Health/Watch"]),
    **dict.fromkeys(
        ["/status", "/metrics", "/live", "Rollout/Status", "ServerReflection/ServerReflectionInfo"], EITHER
    ),
    **{name: {"generation"} for name in ["/generate", "/abort", "Rollout/Generate", "Rollout/Abort"]},
    **{name: {"generation"} for name in ["/v1/models", "/v1/models/{name}", "/v1/completions", "/v1/chat/completions"]},
    **{name: {"generation"} for name in ["/v1/responses", "/v1/messages"]},
    **{name: {"generation"} for name in ["/v1/responses/input_tokens", "/v1/messages/count_tokens"]},
}
SERVICES = {
    "coordinator": [coordinator_pb2],
    "balancer": [rollout_pb2],
    "replica": [rollout_pb2, weights_pb2],
    "trainer": [trainer_pb2],
}


@pytest.fixture(scope="module")
def up(llama, tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("access"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    env = {"BATON_API_KEY": KEYS["generation"], "BATON_CONTROL_KEY": KEYS["control"]}
    env |= {"BATON_TLS_CA": str(folder / "ca.pem")} | dict.fromkeys(
        ["BATON_TLS_CERT", "BATON_TLS_KEY"], str(folder / "server.pem")
    )
    with Launch("up", write_config(folder, llama), env=env | forks.WITH_TORCH) as up:
        found, up.roots = up.addresses(), folder / "ca.pem"
        replica = next(filter(None, map(parse_announcement, (up.run_dir / "logs/r0.log").read_text().splitlines())))
        up.grpc = {"coordinator": found["coordinator"], "balancer": found["balancer_grpc"], "trainer": found["trainer"]}
        up.http = {role: found[f"{role}_http"] for role in up.grpc} | {"replica": replica["http"]}
        up.grpc["replica"] = replica["grpc"]
        yield up


def verdicts(name):
    """For each key that a caller may bring, or none: what must happen."""
    allowed = ALLOWED.get(name, {"control"})
    strangers = dict.fromkeys([None, "wrong", KEYS["control"][:-1]], "unauthenticated" if allowed else "admitted")
    return strangers | {
        key: "admitted" if not allowed or role in allowed else "forbidden" for role, key in KEYS.items()
    }


@pytest.mark.slow
def test_the_fleet_works_under_keys_and_tls(up, llama, monkeypatch):
    async def use(trainer_key):
        async with TrainerClient(up.grpc["trainer"], key=trainer_key) as trainer:
            return await trainer.update_weights(3)

    monkeypatch.setenv("BATON_TLS_CA", str(up.roots))
    assert asyncio.run(use(KEYS["control"])).replicas[0].outcome == "committed"
    with WeightPublisher(up.grpc["coordinator"], "grpc", key=KEYS["control"]) as publisher:
        publisher.update_weights(models.load(llama), 4)
    [response] = RolloutClient(up.grpc["balancer"], key=KEYS["generation"]).generate_batch(["a"], {"max_tokens": 2})
    assert response.global_steps == 4

    with pytest.raises(BatonError, match="needs the other key, BATON_CONTROL_KEY"):
        asyncio.run(use(KEYS["generation"]))
    with pytest.raises(BatonError, match="no key was given"), WeightPublisher(up.grpc["coordinator"]) as publisher:
        publisher.update_weights(models.load(llama))
    with pytest.raises(httpx.TransportError):
        HTTP.get(f"http://{up.http['balancer']}/health")
    written = [up.log, *(path.read_text() for path in up.run_dir.rglob("*") if path.is_file())]
    assert not any(key in text for key in KEYS.values() for text in written)


@pytest.mark.slow
@pytest.mark.parametrize("role", SERVICES)
def test_every_route_without_a_key_with_a_wrong_one_and_with_the_other(up, role):
    context = ssl.create_default_context(cafile=up.roots)
    with httpx.Client(base_url=f"https://{up.http[role]}", verify=context, timeout=60, trust_env=False) as http:
        paths = http.get("/openapi.json").json()["paths"] | {"/openapi.json": ["get"]}
        assert {"/health", "/metrics"} <= paths.keys() <= ALLOWED.keys()
        for path, [method] in paths.items():
            for key, verdict in verdicts(path).items():
                reply = http.request(method, path, headers={"Authorization": f"Bearer {key}"} if key else {})
                statuses = {"unauthenticated": [401], "forbidden": [403], "admitted": [200, 400]}[verdict]
                assert reply.status_code in statuses, (path, key, reply.text)


@pytest.mark.slow
@pytest.mark.parametrize("role", SERVICES)
def test_every_rpc_without_a_key_with_a_wrong_one_and_with_the_other(up, role):
    services = [service for module in SERVICES[role] for service in module.DESCRIPTOR.services_by_name.values()]
    paths = [f"{service.full_name}/{method.name}" for service in services for method in service.methods]
    paths += ["grpc.health.v1.Health/Check", "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]
    refusals = {grpc.StatusCode.UNAUTHENTICATED: "unauthenticated", grpc.StatusCode.PERMISSION_DENIED: "forbidden"}
    credentials = grpc.ssl_channel_credentials(up.roots.read_bytes())
    with grpc.secure_channel(up.grpc[role], credentials, [("grpc.enable_http_proxy", 0)]) as channel:
        for path in paths:
            for key, verdict in verdicts(path.rpartition(".")[2]).items():
                metadata = [("authorization", f"Bearer {key}")] if key else []
                call = channel.stream_stream(f"/{path}")(iter([b""]), metadata=metadata, timeout=120)
                try:
                    next(call, None)
                    found = "admitted"
                except grpc.RpcError as error:
                    assert error.code() is not grpc.StatusCode.UNIMPLEMENTED, path
                    found = refusals.get(error.code(), "admitted")
                call.cancel()
                assert found == verdict, (path, key)


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", "node7:80", "192.0.2.1:80"])
def test_beyond_loopback_needs_the_keys_or_the_flag(address):
    both = {Scope.GENERATION, Scope.CONTROL}
    with pytest.raises(ValueError, match="set BATON_CONTROL_KEY, or pass --insecure"):
        Keys(generation="a").require_for(address, both, insecure=False)
    Keys().require_for(address, both, insecure=True)
    Keys("a", "b").require_for(address, both, insecure=False)
    Keys().require_for("127.0.0.1:80", both, insecure=False)


@pytest.mark.parametrize(("api", "control", "cause"), [("same", "same", "must differ"), ("a\nb", "c", "no spaces")])
def test_keys_that_cannot_work_are_refused(monkeypatch, api, control, cause):
    monkeypatch.setenv("BATON_API_KEY", api)
    monkeypatch.setenv("BATON_CONTROL_KEY", control)
    with pytest.raises(ValueError, match=re.escape(cause)):
        Keys.from_environment()


def test_a_run_on_a_cluster_makes_the_keys_that_it_lacks(monkeypatch, tmp_path):
    monkeypatch.setenv("BATON_API_KEY", "mine")
    monkeypatch.setenv("BATON_CONTROL_KEY", "")
    with pytest.raises(ValueError, match="set BATON_CONTROL_KEY"):
        require_keys(load_config("serve", ["coordinator=head:7000"]), "node7")
    require_keys(load_config("serve", [f"run_dir={tmp_path}"]), "127.0.0.1")
    assert Keys.from_environment() == Keys("mine")
    require_keys(load_config("serve", [f"run_dir={tmp_path}"]), "node7")
    assert (tmp_path / "keys.env").read_text() == f"BATON_CONTROL_KEY={Keys.from_environment().control}\n"
    assert (tmp_path / "keys.env").stat().st_mode & 0o777 == 0o600


def test_a_run_replaces_the_keys_of_an_earlier_run_but_not_a_users_file(monkeypatch, tmp_path):
    config = load_config("serve", [f"run_dir={tmp_path}"])
    path = tmp_path / "keys.env"
    written = []
    for _ in range(2):
        monkeypatch.setenv("BATON_API_KEY", "")
        monkeypatch.setenv("BATON_CONTROL_KEY", "")
        require_keys(config, "node7")
        written.append(path.read_text())
    assert written[0] != written[1]
    monkeypatch.setenv("BATON_CONTROL_KEY", "")
    path.write_text("MY_TOKEN=mine\n")
    with pytest.raises(ValueError, match=r"keys\.env, and that is not a run's"):
        require_keys(config, "node7")
    assert path.read_text() == "MY_TOKEN=mine\n"
    assert Keys.from_environment().control is None


def test_withheld_keys_reach_batons_services_and_no_other_program(monkeypatch, tmp_path):
    monkeypatch.setenv("BATON_API_KEY", "mine")
    monkeypatch.setenv("BATON_CONTROL_KEY", "")
    with keys_withheld():
        require_keys(load_config("serve", [f"run_dir={tmp_path}"]), "node7")
        keys = Keys.from_environment()
        assert keys.generation == "mine"
        assert own_environment()["BATON_CONTROL_KEY"] == keys.control
        assert not re.search("BATON_(API|CONTROL)_KEY", subprocess.check_output(["env"], text=True))
    assert Keys.from_environment() == keys


SHELL_ENVIRONMENT = """
import os
SAVE = f"env >> {os.path.dirname(__file__)}/inherited"
os.system(SAVE)

async def play(task, policy):
    os.system(SAVE)
    return len((await policy.generate()).text)
"""


@pytest.mark.long
def test_a_shell_that_an_environment_starts_in_a_run_has_no_keys(llama, tmp_path):
    (tmp_path / "mine.py").write_text(SHELL_ENVIRONMENT)
    config = write_config(tmp_path, llama, steps=1, environment={"function": "mine.py:play"})
    with Launch("train", config, env={"BATON_API_KEY": "secret-one", "BATON_CONTROL_KEY": "secret-two"}) as run:
        run.finish(0)
    inherited = (tmp_path / "inherited").read_text()
    assert "PATH=" in inherited
    assert "secret-" not in inherited


def test_a_key_can_come_from_a_file_which_must_hold_one(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", "")
    monkeypatch.setenv("BATON_API_KEY_FILE", str(path := tmp_path / "key"))
    with pytest.raises(ValueError, match=r"BATON_API_KEY_FILE: .*No such file"):
        Keys.from_environment()
    path.write_text("\n")
    with pytest.raises(ValueError, match="is empty"):
        Keys.from_environment()
    path.write_text("from-a-file\r\n")
    assert Keys.from_environment().generation == "from-a-file"
    monkeypatch.setenv("BATON_API_KEY", "set")
    assert Keys.from_environment().generation == "set"
