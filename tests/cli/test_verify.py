import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ghostprefix.verification.reference import swap
from tests import zoo

REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m", "distilbert/distilgpt2"]


def test_built_in_models(cli):
    assert cli("verify").stdout.endswith("PASSED\n")


def test_json(cli, folder):
    report = json.loads(cli("verify", folder, "--json", "--n", 2, "--text", "Names refer to objects.").stdout)
    assert (report["passed"], report["n"]) == (True, 2)
    assert all({"name", "error", "tolerance", "passed"} <= check.keys() for check in report["checks"])


def test_a_failure_exits_with_1(cli, folder, monkeypatch):
    monkeypatch.setattr(swap, "softmax_n", lambda x, dim, n: x.softmax(dim) / 2)
    assert "first diverges in model.layers.0" in cli("verify", folder, status=1).stdout


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("missing", "there is no folder"),
        ("empty", "holds no model"),
        ("truncated", "truncated or damaged"),
        ("no weights", "cannot load"),
        ("encoder", "relative position bias"),
        ("remote code", "--trust-remote-code"),
    ],
)
def test_a_bad_model_gets_one_message(cli, folder, tmp_path, fault, cause):
    path = tmp_path / "model"
    if fault == "empty":
        path.mkdir()
    elif fault == "encoder":
        zoo.tiny("mpnet").save_pretrained(path)
    elif fault != "missing":
        weights = shutil.copytree(folder, path) / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:9000])
        if fault == "no weights":
            weights.unlink()
        if fault == "remote code":
            (path / "mine.py").write_text("raise SystemExit('remote code ran')")
            (path / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    message = cli("verify", path, status=2).stderr.splitlines()[-1]
    assert message.startswith("Error: ") and cause in message


@pytest.mark.slow
def test_a_gated_model_says_how_to_get_in(tmp_path):
    """Through the real client, against a hub on this machine that answers as the real one does."""

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-m", "ghostprefix", "verify", "some/model"]
        result = subprocess.run(command, env=os.environ | hub | {"NO_PROXY": "*"}, capture_output=True, text=True)
        server.shutdown()
    assert result.returncode == 2 and "it is gated. Ask for access" in result.stderr


def test_a_broken_folder_is_not_judged_by_its_name(cli, tmp_path):
    (path := tmp_path / "aggregated-trust_remote_code").mkdir()
    (path / "config.json").write_text("{")
    assert "not a valid JSON" in cli("verify", path, status=2).stderr


@pytest.mark.parametrize(("option", "cause"), [("--text=a", "6 to 256 tokens"), ("--device=abacus", "--device")])
def test_a_bad_option_gets_one_message(cli, folder, option, cause):
    assert cause in cli("verify", folder, option, status=2).stderr


def test_help_does_not_import_torch():
    code = "import sys, ghostprefix.cli as c; c.main(['-h'], standalone_mode=False)\n"
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("name", zoo.first(REAL[:2], REAL))
def test_real_weights(cli, hub, name):
    assert cli("verify", hub(name)).stdout.endswith("PASSED\n")
