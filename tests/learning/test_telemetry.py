"""Each test starts a fresh interpreter, since the libraries read their settings once, on import."""

import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

from tests.learning.datasets import require_weights

LOAD_ENCODER = "from napari_segjury.learning.encoders import load_encoder; load_encoder()"
RUN_BOTH_ENCODERS_WITHOUT_SOCKETS = """
import sys
import numpy as np

def reject_network_access(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print(event)
        raise PermissionError(event)

sys.addaudithook(reject_network_access)
from napari_segjury.learning.encoders import load_backbone

for name in ("dinov2", "sam2"):
    print(len(load_backbone(name).compute_feature_maps(np.zeros((224, 224, 3)))))
"""


def run_python(script, **variables):
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name} | variables
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)


def test_torch_and_transformers_run_local_weights_silently_without_network_access():
    require_weights("dinov2", "sam2")
    process = run_python(RUN_BOTH_ENCODERS_WITHOUT_SOCKETS, HF_HUB_OFFLINE="0")
    assert (process.returncode, process.stdout.split(), process.stderr) == (0, ["4", "4"], "")


def test_hub_requests_fetch_only_the_weights_and_send_no_usage_data(tmp_path):
    requests = []

    class MockHub(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["User-Agent"]))
            self.send_error(404)

        do_HEAD = do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), MockHub) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        run_python(
            "import huggingface_hub.constants; " + LOAD_ENCODER,
            HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
            HF_HOME=str(tmp_path),
            HF_HUB_CACHE=str(tmp_path),
            HF_HUB_OFFLINE="0",
            SEGJURY_WEIGHTS="",
            AI_AGENT="example",
            NO_PROXY="127.0.0.1",
        )
        server.shutdown()
    assert requests
    for path, user_agent in requests:
        assert path.endswith("/model.safetensors")
        assert "agent/" not in user_agent
