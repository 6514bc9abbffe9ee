"""The manual's recipe for Ray Data."""

import os
import re
import subprocess
import sys
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "loading.md"
# Ray listens on every interface, so it runs where there is only loopback. The PID namespace ends
# all its processes together with the program.
NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
PROLOGUE = """
import fcntl, socket, struct

assert [name for _, name in socket.if_nameindex()] == ["lo"]
with socket.socket() as control:
    SIOCSIFFLAGS, IFF_UP = 0x8914, 1
    fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

import ray

ray.init(
    address="local",
    num_cpus=2,
    include_dashboard=False,
    object_store_memory=100_000_000,
    log_to_driver=False,
)
"""


def test_ray_data_recipe_prints_documented_output(tmp_path):
    pattern = r'```py title="ray_data.py"\n(.*?)```.*?```text\n(.*?)```'
    program, expected = re.search(pattern, MANUAL.read_text("utf-8"), re.DOTALL).groups()
    (tmp_path / "ray_data.py").write_text(PROLOGUE + program)
    environment = os.environ | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [*NAMESPACES, sys.executable, "ray_data.py"]
    process = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr[-3000:]
    assert expected in process.stdout
