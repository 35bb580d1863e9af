"""The compose files, without a Docker engine.

Each service runs as a process, with the command, environment and health check that compose resolves for it.
Only what a container would give it is replaced: host names and ports become loopback's, and mounts become links.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from baton.types import GB
from baton_launcher.config.run_config import load_config
from baton_launcher.planning.fit import Fit, Hardware
from baton_launcher.planning.workload import Workload
from tests.support import forks, models, real_sizes
from tests.support.programs import free_ports, program
from tests.support.runs import REWARD, write_config
from tests.support.services import BATON, HTTP, QUICK_TIMEOUTS, ROOT, Process
from tests.support.waiting import wait_until

DEPLOY = ROOT / "deploy"
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
GPU, CPU = ["compose.yaml"], ["compose.yaml", "compose.cpu.yaml"]
CONTAINER_PORTS = [7000, 7001, 7003, 7100, 7101, 8000, 8001, 8003, 8100, 8101, 9090]


def resolve(files, folder=DEPLOY, **settings):
    command = [program("docker-compose"), f"--env-file={os.devnull}", *(f"--file={name}" for name in files)]
    command += ["--profile=jobs", "--profile=monitoring", "config", "--format=json"]
    done = subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True, timeout=120)
    if done.returncode or done.stderr:
        raise ValueError(done.stderr)
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("files", [GPU, CPU], ids=["gpu", "cpu"])
def test_compose_accepts_each_variant_and_it_is_closed_to_the_network(files):
    services = resolve(files, ROLLOUT_GPUS="0,1,2,3", TRAINER_GPUS="4")
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    for name in ("coordinator", "balancer", "rollout", "trainer"):
        assert services[name].keys() >= {"init", "restart", "healthcheck"}
    for name, gpus in {"rollout": "0,1,2,3", "trainer": "4"}.items():
        service = services[name]
        assert service["environment"]["CUDA_VISIBLE_DEVICES"] == (gpus if files is GPU else "")
        volumes = {each["target"]: each["source"] for each in service["volumes"]}
        assert volumes[service["environment"]["BATON_SOCKET_DIR"]] == "sockets"
        assert ("deploy" in service, service["ipc"] == "host", "shm_size" in service) == (
            files is GPU,
            files is GPU,
            files is CPU,
        )
    mounted = [
        volume["source"] for each in services.values() for volume in each.get("volumes", ()) if volume["type"] == "bind"
    ]
    assert all(Path(source).exists() for source in mounted)


def gpus_of_rollout(services):
    return services["rollout"]["environment"].get("CUDA_VISIBLE_DEVICES")


def test_the_root_file_needs_no_setting_and_takes_every_gpu():
    services = resolve([], folder=ROOT)
    assert (gpus_of_rollout(services), services["trainer"]["environment"]["CUDA_VISIBLE_DEVICES"]) == (None, "0")
    assert services["coordinator"]["build"]["context"] == str(ROOT)
    assert gpus_of_rollout(resolve([], folder=ROOT, ROLLOUT_GPUS="2,3")) == "2,3"
    assert gpus_of_rollout(resolve(GPU)) == "0"


def test_the_example_for_eight_gpus_fits_them(tmp_path):
    settings = dict(re.findall(r"^# (\w+)=(.*)", (DEPLOY / ".env.example").read_text(), re.MULTILINE))
    settings["MODEL"] = real_sizes.save_config(settings["MODEL"], tmp_path)
    _, name, *arguments = resolve(GPU, **settings)["trainer"]["command"]
    config = load_config(
        name, [each for each in arguments if not each.startswith("--")] + ["sampling.max_tokens=16000"]
    )
    assert not Fit(config, Workload.of(config, 1024, trainer=True), Hardware([8], 76 * GB)).shortages


def test_keys_are_made_once_kept_and_replaced_by_those_that_are_set(tmp_path):
    def shown(**env):
        script = f'eval "$(sh {DEPLOY / "keys.sh"} show)"; echo "$BATON_API_KEY $BATON_CONTROL_KEY"'
        return subprocess.check_output(["sh", "-c", script], cwd=tmp_path, env={"PATH": PATH} | env, text=True).split()

    (tmp_path / "keys").mkdir()
    generation, control = shown()
    assert len({generation, control}) == 2 and len(control) == 48
    assert shown() == [generation, control]
    assert shown(BATON_API_KEY="it's$(mine)") == ["it's$(mine)", control]
    assert (tmp_path / "keys/control_key").stat().st_mode & 0o777 == 0o600


class Node:
    def __init__(self, home, exits, files, **settings):
        self.home, self.exits = home, exits
        self.services = resolve(files, **settings)
        self.ports = dict(zip(CONTAINER_PORTS, free_ports(len(CONTAINER_PORTS)), strict=True))
        for name in ("bin", "sockets", "keys"):
            (home / name).mkdir()
        for name in ("train", "keys"):
            (home / f"bin/baton-{name}").symlink_to(DEPLOY / f"{name}.sh")
        mounts = {
            each["target"]: each["source"] for service in self.services.values() for each in service.get("volumes", ())
        }
        (home / "project").symlink_to(mounts["/home/baton/project"])
        path = os.pathsep.join([str(home / "bin"), PATH])
        self.env = {"PATH": path, "BATON_SETTLE_SECONDS": QUICK_TIMEOUTS["BATON_SETTLE_SECONDS"]}
        assert "docker compose run" in output_of(self.start("keys"))
        self.keys = dict(re.findall(r"export (\w+)=(\w+)", output_of(self.start("keys", "show"))))

    def local(self, text):
        hosts = "|".join(["0.0.0.0", "127.0.0.1", *self.services])
        text = re.sub(rf"\b(?:{hosts}):(\d+)", lambda match: f"127.0.0.1:{self.ports[int(match[1])]}", text)
        text = re.sub(r"^/home/baton", str(self.home), text)
        return re.sub(r"^--advertise=\w+$", "--advertise=127.0.0.1", text)

    def spawn(self, command, env):
        env = self.env | {name: self.local(value) for name, value in env.items()}
        process = Process([self.local(str(part)) for part in command], self.home, env)
        self.exits.callback(process.stop)
        return process

    def start(self, name, *arguments):
        service = self.services[name]
        for other in service.get("depends_on", {}).keys() - {"keys"}:
            self.wait_healthy(other)
        command, env = [*(service["entrypoint"] or ["baton"]), *(arguments or service["command"] or ())], {}
        if command[0] == "baton" and name not in ("coordinator", "balancer"):  # Those two run the installed script.
            command, env = [*BATON, *command[1:]], forks.WITH_TORCH
        service["process"] = self.spawn(command, service["environment"] | env)
        return service["process"]

    def wait_healthy(self, name):
        def healthy():
            assert service["process"].alive, service["process"].log
            return self.spawn(service["healthcheck"]["test"][1:], {}).popen.wait(60) == 0

        service = self.services[name]
        wait_until(healthy, 400, pause=1)

    def get(self, address, path, **query):
        headers = {"Authorization": f"Bearer {self.keys['BATON_API_KEY']}"}
        return HTTP.get(f"http://{self.local(address)}{path}", params=query, headers=headers).json()


def output_of(process, status=0):
    assert process.popen.wait(600) == status, process.log
    return process.log


def write_project(folder, model):
    """Its reward needs a package that only its requirements bring, and its config needs a reference."""
    reward = "import only_here\n" + REWARD
    write_config(folder, model, reward=reward, run_dir="runs/mine", steps=2, kl={"coefficient": 0.01})
    (folder / "requirements.txt").write_text("--no-index\n./only_here-1-py3-none-any.whl\n")
    with zipfile.ZipFile(folder / "only_here-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("only_here.py", "")
        wheel.writestr("only_here-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: only_here\nVersion: 1\n")
        wheel.writestr("only_here-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("only_here-1.dist-info/RECORD", "")


@pytest.fixture(scope="module")
def node(llama, tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    write_project(project, llama)
    settings = {
        "MODEL": llama,
        "PROJECT": str(project),
        "ROLLOUT_REPLICAS": "2",
        "ROLLOUT_ARGS": "--engine=transformers",
    }
    with contextlib.ExitStack() as exits:
        node = Node(tmp_path_factory.mktemp("home"), exits, CPU, **settings)
        names = ["rollout", "balancer", "coordinator", "trainer"]
        for name in names:
            node.start(name)
        for name in names:
            node.wait_healthy(name)
        wait_until(
            lambda: [each["state"] for each in node.get("balancer:8000", "/status")["replicas"]] == ["serving"] * 2
        )

        scraping = node.local((DEPLOY / "monitoring/prometheus.yaml").read_text())
        (node.home / "prometheus.yaml").write_text(scraping.replace("/run/secrets", str(node.home / "keys")))
        node.spawn([program("prometheus"), "--config.file=prometheus.yaml", "--web.listen-address=127.0.0.1:9090"], {})
        yield node


def example(node, *command, **env):
    addresses = {
        "BATON_BALANCER": "balancer:7001",
        "BATON_COORDINATOR": "coordinator:7000",
        "BATON_TRAINER": "trainer:7003",
    }
    command = [*command[:-1], ROOT / "examples/clients" / command[-1]]
    return output_of(
        node.spawn(command, node.keys | addresses | {"BATON_URL": "http://balancer:8000", "NO_PROXY": "*"} | env)
    )


@pytest.mark.long
def test_curl_generates(node):
    whole, *events = filter(None, example(node, "generate.sh").splitlines())
    assert json.loads(whole)["request_id"] == "a1"
    assert json.loads(events[-2].removeprefix("data: "))["stop_reason"]
    assert events[-1] == "data: [DONE]"


@pytest.mark.long
def test_the_keys_that_compose_made_are_asked_for(node):
    assert HTTP.post(f"http://{node.local('balancer:8000')}/generate", json={"prompt": "a"}).status_code == 401


@pytest.mark.long
def test_grpcurl_calls_update_weights(node):
    program("grpcurl")
    report = json.loads(example(node, "update_weights.sh"))
    assert [replica["outcome"] for replica in report["replicas"]] == ["committed"] * 2
    assert node.get("balancer:8000", "/status")["global_steps"] == 7


@pytest.mark.long
def test_the_openai_client_chats(node):
    version = node.get("balancer:8000", "/status")["version"]
    assert example(node, "python", "openai_chat.py").count(f"came from version {version}\n") == 2


@pytest.mark.long
def test_a_plain_pytorch_loop_publishes(node, llama):
    log = example(node, "python", "own_loop.py", MODEL=llama)
    status = node.get("balancer:8000", "/status")
    assert status["global_steps"] == 3
    assert log.endswith(f"published as version {status['version']}\n")


@pytest.mark.long
def test_a_project_trains_exports_and_reports(node, llama):
    output_of(node.start("train", "config.yaml"))
    rows = [json.loads(line) for line in (node.home / "runs/mine/metrics.jsonl").read_text().splitlines()]
    assert [(row["step"], "kl/mean" in row) for row in rows] == [(1, True), (2, True)]
    assert node.get("balancer:8000", "/status")["version"] == rows[-1]["version"]
    exported = models.load(node.home / output_of(node.start("baton", "export", "runs/mine")).splitlines()[-1])
    assert not exported.lm_head.weight.equal(models.load(llama).lm_head.weight)
    output_of(node.start("baton", "report", "runs/mine"))
    assert "user: task " in (node.home / "runs/mine/report.html").read_text()


@pytest.mark.long
def test_a_replica_that_dies_is_started_again(node):
    node.services["rollout"]["process"].descendant(f"--http={node.local('rollout:8101')}").kill()

    def serving():
        return [each["id"] for each in node.get("balancer:8000", "/status")["replicas"] if each["state"] == "serving"]

    wait_until(lambda: any(name.endswith("-1.1") for name in serving()), pause=0.5)


@pytest.mark.long
def test_prometheus_has_data_for_every_panel(node):
    for panel in json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]:
        for query in (target["expr"] for target in panel["targets"]):
            wait_until(
                lambda query=query: node.get("127.0.0.1:9090", "/api/v1/query", query=query)["data"]["result"], pause=1
            )


@pytest.mark.long
def test_the_training_variant_runs_a_project_on_a_fleet_of_its_own(llama, tmp_path_factory):
    write_project(project := tmp_path_factory.mktemp("project"), llama)
    with contextlib.ExitStack() as exits:
        settings = {"PROJECT": str(project), "CONFIG": "config.yaml"}
        node = Node(tmp_path_factory.mktemp("home"), exits, ["compose.train.yaml"], **settings)
        output_of(node.start("run"))
    assert (node.home / "runs/demo/model/config.json").exists()
