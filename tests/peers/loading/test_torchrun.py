"""The manual's recipe for `torchrun`."""

import os
import re
import subprocess
import sys
from pathlib import Path

MANUAL = Path(__file__).parents[3] / "docs" / "loading.md"
# PyTorch's store listens on every interface, so it runs where there is only loopback.
NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
LAUNCHER = """
import fcntl, socket, struct

with socket.socket() as control:
    SIOCSIFFLAGS, IFF_UP = 0x8914, 1
    fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

from torch.distributed.run import main

main(["--nproc-per-node=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", "train.py"])
"""


def test_torchrun_recipe_prints_documented_output(tmp_path):
    pattern = r'```py title="train.py"\n(.*?)```.*?```text\n(.*?)```'
    program, expected = re.search(pattern, MANUAL.read_text("utf-8"), re.DOTALL).groups()
    (tmp_path / "train.py").write_text(program)
    command = [*NAMESPACES, sys.executable, "-c", LAUNCHER]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr[-3000:]
    assert process.stdout == expected
