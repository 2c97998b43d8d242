"""A real Ray cluster that can reach nothing but itself.

Ray looks up cloud metadata addresses, for its usage statistics and to detect TPUs, and it finds
its own address by the route to a public one. So it runs only in a network namespace that has
nothing but loopback.
"""

import fcntl
import os
import secrets
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
# So that a dead node is noticed in seconds, and not in a minute.
IMPATIENT = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500"}
_SET_FLAGS, _UP = 0x8914, 0x1


def in_a_namespace(*command):
    """The command line for it, or None. Whatever it starts ends with it."""
    for user in ([], ["--map-root-user"]):
        unshare = ["unshare", *user, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        with suppress(OSError):
            if subprocess.run([*unshare, "true"], capture_output=True).returncode == 0:
                return [*unshare, sys.executable, __file__, *map(str, command)]
    return None


def require_only_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "not in a namespace"


class Nodes:
    address = "127.0.0.2:6379"

    def __init__(self, scratch):
        self.scratch, self.processes = scratch, []
        self.hidden = scratch / "hidden"  # on the nodes, this folder is empty
        self.hidden.mkdir()

    def add(self, *flags):
        require_only_loopback()
        start = [Path(sys.executable).parent / "ray", "start", "--block", "--num-cpus=1", *flags]
        start += ["--disable-usage-stats", "--object-store-memory=200000000"]
        start += [f"--node-ip-address=127.0.0.{2 + len(self.processes)}"]
        hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"']
        process = psutil.Popen(
            [*hide, self.hidden, *start],
            cwd="/",
            env={**os.environ, **IMPATIENT, "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.processes.append(process)
        said = []
        while "--block" not in "".join(said):
            said.append(process.stdout.readline())
            assert said[-1], "".join(said)

    def add_worker_node(self):
        self.add(f"--address={self.address}", "--min-worker-port=30000", "--max-worker-port=39999")

    def kill_last(self):
        node = self.processes.pop()
        for process in [node, *node.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.communicate()


@contextmanager
def two_nodes():
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as scratch:
        nodes = Nodes(Path(scratch))
        try:
            nodes.add("--head", "--include-dashboard=false", f"--temp-dir={scratch}")
            nodes.add_worker_node()
            yield nodes
        finally:
            while nodes.processes:
                nodes.kill_last()


if __name__ == "__main__":
    require_only_loopback()
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    variables = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
    variables |= {"RAY_USAGE_STATS_ENABLED": "0", "SURESTEP_TEST_NAMESPACE": "1"}
    variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    child = subprocess.Popen(sys.argv[1:], env=variables, cwd=ROOT)
    # As the namespace's first process, this one has to reap the orphans.
    while (ended := os.wait())[0] != child.pid:
        pass
    sys.exit(os.waitstatus_to_exitcode(ended[1]))
