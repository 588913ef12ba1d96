"""Training, segmenting and exporting open no connection. They run isolated, with system calls traced."""

import shutil
import sys

import pytest

from shared_networks.bundling.write import write_bundle
from tests.commands import shell, tiny_recipe
from tests.folders import write_decathlon

ISOLATED = ["unshare", "--map-root-user", "--net"]

WORK = """
import sys
from shared_networks import cli
bundle, data, out = sys.argv[1:]
cli.train(bundle, data, steps="2")
cli.segment(bundle, data + "/imagesTr", out, engine="openvino")
cli.export(bundle, to="onnx")
"""


def network_calls(tmp_path, program, *arguments):
    if not (shutil.which("strace") and shutil.which("unshare")) or shell(*ISOLATED, "true", check=False).returncode:
        pytest.skip("needs strace, and the right to make a network namespace")
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", tmp_path / "trace"]
    # As a user has it: the libraries keep quiet by themselves in CI, or once the tests have told them to.
    user = ["env", "-u", "CI", "-u", "ORT_DISABLE_TELEMETRY", f"HOME={tmp_path}"]
    shell(*ISOLATED, *trace, *user, sys.executable, "-c", program, *arguments)
    return [line for line in (tmp_path / "trace").read_text().splitlines() if "AF_INET" in line]


def test_the_trace_sees_a_connection(tmp_path):
    assert network_calls(tmp_path, "import socket; socket.socket().connect_ex(('127.0.0.1', 9))")


def test_nothing_leaves_the_machine(tmp_path):
    write_bundle(tiny_recipe(), tmp_path / "b")
    assert network_calls(tmp_path, WORK, tmp_path / "b", write_decathlon(tmp_path / "data"), tmp_path / "out") == []
    assert (tmp_path / "b/models/model.onnx").exists() and "OpenVINO" in (tmp_path / "out/run.json").read_text()
