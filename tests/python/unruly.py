"""A reward whose score is the completion as a number, unless the completion orders mischief."""

import ctypes
import os
import re
import subprocess
import sys
import time
from pathlib import Path


def obey(text):
    order, _, argument = text.partition(" ")
    if order == "loop":
        re.match("(a+)+$", "a" * 99 + "b")
    elif order == "throw":
        raise KeyError("a secret of the row")
    elif order == "exit":
        sys.exit(3)
    elif order == "vanish":
        os._exit(4)
    elif order == "crash":
        ctypes.string_at(0)
    elif order == "print":
        os.write(1, b"noise\n" * 20_000)
    elif order == "pid":
        return os.getpid()
    elif order == "spawn":
        child = subprocess.Popen(["sleep", "600"])
        Path(argument).write_text(f"{os.getpid()} {child.pid}\n")
        child.wait()
    elif order == "meet":
        Path(argument, str(os.getpid())).touch()
        while len(os.listdir(argument)) < 2:
            time.sleep(0.01)
    return float(text) if text.isdecimal() else -1.0


def reward(completions, **kwargs):
    return [obey(text if isinstance(text, str) else text[0]["content"]) for text in completions]
