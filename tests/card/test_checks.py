"""The card's own checks notice what they are there for, and vLLM calls nobody."""

import http.server
import os
import subprocess
import sys
import threading

import pytest
import torch

from tests.support import forks
from tests.support.simulated_card import network

pytestmark = [pytest.mark.card, pytest.mark.vllm]
CHOOSES_ATTENTION = """
from baton_rollout.engines.vllm_options import prepare_environment
import os, sys
os.environ.pop("FLASHINFER_CUBINS_REPOSITORY")
if sys.argv[1:]:
    os.environ["FLASHINFER_CUBINS_REPOSITORY"] = sys.argv[1]
prepare_environment()
assert "FLASHINFER_CUBINS_REPOSITORY" in os.environ and "vllm.utils.flashinfer" not in sys.modules
from vllm.utils.flashinfer import supports_trtllm_attention
print(supports_trtllm_attention())
"""


@pytest.fixture
def attempts(tmp_path, monkeypatch):
    """Takes the place of the session's record, which must stay empty."""
    monkeypatch.setenv(network.ATTEMPTS, str(tmp_path / "attempts"))
    (tmp_path / "attempts").touch()
    return tmp_path / "attempts"


@pytest.mark.parametrize("holder", ["parameter", "attribute"])
def test_a_moved_tensor_is_noticed(holder):
    from tests.support.simulated_card.worker import no_tensor_moved

    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model[0].tables = [torch.ones(2)]
    with no_tensor_moved(model):
        model[0].weight.data.zero_()
    with pytest.raises(AssertionError, match=r"moved \['model\.0\.(weight|tables\.0)'\]"), no_tensor_moved(model):
        if holder == "parameter":
            model[0].weight.data = torch.ones(2, 2)
        else:
            model[0].tables = [torch.ones(2)]


def test_an_outside_address_is_refused_and_recorded(attempts):
    """Only the events are raised here. No socket is made."""
    sys.audit("socket.connect", None, ("127.0.0.1", 80))
    sys.audit("socket.connect", None, "/run/a-unix-socket")
    with pytest.raises(PermissionError):
        sys.audit("socket.connect", None, ("192.0.2.1", 443))
    with pytest.raises(PermissionError):
        sys.audit("socket.getaddrinfo", "outside.invalid", 443, 0, 0, 0)
    assert attempts.read_text().split() == ["192.0.2.1", "outside.invalid"]


class _Repository(http.server.BaseHTTPRequestHandler):
    """Stands in for NVIDIA's server."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()


def _finds_the_repository(*address):
    command = [sys.executable, "-c", CHOOSES_ATTENTION, *address]
    result = subprocess.run(command, env=os.environ | forks.WITH_TORCH, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()[-1] == "True"


def test_vllm_asks_for_kernels_only_at_an_address_that_the_user_gave(attempts):
    assert not _finds_the_repository()
    assert not attempts.read_text()
    with http.server.HTTPServer(("127.0.0.1", 0), _Repository) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert _finds_the_repository(f"http://127.0.0.1:{server.server_port}")
