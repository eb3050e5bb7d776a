"""Writes the Python package's messages and stubs. Run it after changing a public proto."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PUBLIC = ["environment", "event", "job", "job_service", "reward"]
SERVICES = ["environment", "job_service", "reward"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "python/src")
    out = parser.parse_args().out
    inputs = [f"-I{ROOT / 'proto'}", *(f"cohort/v1/{name}.proto" for name in PUBLIC)]
    # The code of the system's protoc 3.21 loads under every protobuf from 3.20 on, where a newer
    # protoc's refuses any older than itself. The newer one writes the better type stubs.
    subprocess.run(["protoc", f"--python_out={out}", *inputs], check=True)
    # The same holds for the system's gRPC plugin and grpcio.
    plugin = f"--plugin=protoc-gen-stubs={shutil.which('grpc_python_plugin')}"
    services = [f"cohort/v1/{name}.proto" for name in SERVICES]
    subprocess.run(["protoc", plugin, f"--stubs_out={out}", inputs[0], *services], check=True)
    newer = [sys.executable, "-m", "grpc_tools.protoc"]
    subprocess.run([*newer, f"--pyi_out={out}", *inputs], check=True)


if __name__ == "__main__":
    main()
