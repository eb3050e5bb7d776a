"""The soak's machines: network namespaces on one bridge, each with a process that is kept alive."""

import os
import subprocess
import threading
from pathlib import Path

from support.training import Process


def run(command):
    subprocess.run(command.split(), check=True)


def make_network():
    """Only for a process that has network and mount namespaces of its own."""
    assert os.getpid() == 1, "run this through test_soak.py"
    run("mount -t tmpfs none /run")
    run("ip link set lo up")
    run("ip link add name hub type bridge")
    run("ip address add 10.0.0.1/24 dev hub")
    run("ip link set hub up")


class Host:
    def __init__(self, name, address, logs, *arguments, **options):
        self.name = name
        self.starts = 0
        self.exit_codes = []
        self._logs, self._arguments, self._options = logs, arguments, options
        self._enter = ["nsenter", f"--net=/run/netns/{name}"]
        self._lock = threading.Lock()
        run(f"ip netns add {name}")
        run(f"ip link add name {name} type veth peer name eth0 netns {name}")
        run(f"ip link set {name} master hub up")
        for step in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            run(f"{' '.join(self._enter)} ip {step}")
        self._start()

    def _start(self):
        self.starts += 1
        log = self._logs / f"{self.name}-{self.starts}.log"
        self.process = Process(log, *self._arguments, prefix=self._enter, **self._options)

    def revive(self):
        """What Kubernetes or systemd would do."""
        with self._lock:
            if (code := self.process.popen.poll()) is not None:
                self.exit_codes.append(code)
                self._start()

    def signal(self, number):
        with self._lock:
            self.process.popen.send_signal(number)

    def connect(self, connected):
        """Off the bridge the host's link stays up, and its packets vanish without an error."""
        run(f"ip link set {self.name} {'master hub' if connected else 'nomaster'}")

    def usage(self):
        folder = Path(f"/proc/{self.process.pid}")
        pages = int((folder / "statm").read_text().split()[1])
        return {
            "memory_mib": pages * os.sysconf("SC_PAGE_SIZE") >> 20,
            "files": len(os.listdir(folder / "fd")),
            "threads": len(os.listdir(folder / "task")),
        }
