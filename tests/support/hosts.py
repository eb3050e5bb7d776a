"""Several hosts on this machine: network namespaces on a bridge that leads nowhere else."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
import uuid

import pytest

from support.programs import program, run_program


class Hosts:
    """Each host has an address, a host name and an /etc/hosts that names the others."""

    def __init__(self, folder):
        self.folder = folder
        self.addresses = {}
        self.processes = {}
        self.prefix = f"cohort-{uuid.uuid4().hex[:8]}-"
        self.switch = self.prefix + "switch"
        (folder / "hosts").write_text("127.0.0.1 localhost\n")
        (folder / "resolv.conf").write_text("")

    def __enter__(self):
        made = subprocess.run([program("ip"), "netns", "add", self.switch], capture_output=True)
        if made.returncode != 0:
            pytest.skip("making network namespaces needs root")
        self._ip(self.switch, "link add bridge0 type bridge", "link set bridge0 up")
        return self

    def __exit__(self, *error):
        for namespace in [self.prefix + name for name in self.addresses] + [self.switch]:
            for pid in run_program("ip", "netns", "pids", namespace).split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            run_program("ip", "netns", "delete", namespace)
        for label, process in self.processes.items():
            process.wait()
            print(f"--- {label}\n{self.log(label)}")  # pytest shows it after a failure.

    @staticmethod
    def _ip(namespace, *commands):
        run_program("ip", "-n", namespace, "-batch", "-", input="\n".join(commands))

    def add(self, name):
        number = len(self.addresses) + 1
        namespace, port, address = self.prefix + name, f"port{number}", f"10.77.0.{number}"
        run_program("ip", "netns", "add", namespace)
        self.addresses[name] = address
        self._ip(
            self.switch,
            f"link add {port} type veth peer name eth0 netns {namespace}",
            f"link set {port} master bridge0 up",
        )
        self._ip(namespace, f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up")
        self.alias(name, name)

    def alias(self, name, alias):
        with open(self.folder / "hosts", "a") as file:
            print(self.addresses[name], alias, file=file)

    def command(self, name, arguments, mounts=(), folder="."):
        """`mounts` are (source, a path in /srv, read-only)."""
        steps = [
            ["hostname", name],
            *(["mount", "--bind", self.folder / f, f"/etc/{f}"] for f in ("hosts", "resolv.conf")),
            ["mount", "-t", "tmpfs", "tmpfs", "/srv"],
            *(
                ["mount", "-m", "-o", "bind,ro" if read_only else "bind", source, target]
                for source, target, read_only in mounts
            ),
            ["cd", folder],
            ["exec", *arguments],
        ]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        return ["ip", "netns", "exec", self.prefix + name, "unshare", "--uts", "sh", "-c", script]

    def start(self, name, arguments, env=None, label=None, **options):
        label = label or name
        with open(self.folder / f"{label}.log", "w") as log:
            command = self.command(name, arguments, **options)
            self.processes[label] = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def run(self, name, arguments, env=None):
        return run_program(*self.command(name, arguments), env=env, timeout=300)

    def await_success(self, name, arguments, env=None, seconds=300):
        """Runs a command until it succeeds, and fails as soon as a started process has ended."""
        start = time.monotonic()
        command = self.command(name, arguments)
        while (result := subprocess.run(command, env=env, capture_output=True)).returncode != 0:
            ended = [label for label, p in self.processes.items() if p.poll() is not None]
            assert not ended, f"{ended} ended"
            waited = time.monotonic() - start
            assert waited < seconds, f"{arguments}: {result.stderr}"
            time.sleep(0.3 + waited / 10)  # Each try takes CPU from what it waits for.

    def log(self, label):
        return (self.folder / f"{label}.log").read_text()
