"""The main program of a process that runs the user's code."""

import faulthandler
import os
import pickle
import signal
import socket
import sys
import threading
from dataclasses import replace

from cohort._rewards.conventions import RewardFunction
from cohort._rewards.loading import describe, describe_loading, digest, load
from cohort._rewards.messages import HEADER, Group, Target, frame
from cohort._rewards.supervisor import fork_supervised


class Channel:
    """To the server. One thread may receive, and any may send."""

    def __init__(self, channel_fd: int, stacks_fd: int) -> None:
        if sys.platform == "linux":
            fork_supervised([channel_fd, stacks_fd])
        for fd in (channel_fd, stacks_fd):
            os.set_inheritable(fd, False)
        # These report even from inside native code that holds the interpreter's lock.
        faulthandler.enable(stacks_fd)
        faulthandler.register(signal.SIGUSR1, stacks_fd)
        self._socket = socket.socket(fileno=channel_fd)
        self._incoming = self._socket.makefile("rb")
        self._sending = threading.Lock()

    def receive(self) -> object:
        header = self._incoming.read(HEADER.size)
        if not header:
            os._exit(0)
        return pickle.loads(self._incoming.read(HEADER.unpack(header)[0]))

    def send(self, message: object) -> None:
        data = frame(message)
        with self._sending:
            self._socket.sendall(data)


def main(channel_fd: int, stacks_fd: int) -> None:
    channel = Channel(channel_fd, stacks_fd)
    target = channel.receive()
    assert isinstance(target, Target)
    try:
        function = RewardFunction(load(target))
        loaded = replace(function.describe(), code=digest(target))
    except BaseException as error:
        channel.send(describe_loading(error, target))
        return
    channel.send(loaded)
    while True:
        group = channel.receive()
        assert isinstance(group, Group)
        try:
            channel.send(function(group))
        except BaseException as error:
            channel.send(describe(error, target))
