"""Runs the formatters and linters on the given files, or on all that git does not ignore."""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = Path(sys.executable).parent
GENERATED = ("_pb2.py", "_pb2_grpc.py")


def project_files() -> list[str]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return [name for name in names if (ROOT / name).is_file()]


def run(tool: str, flags: list[str], files: list[str]) -> bool:
    if not files:
        return True
    command = [str(TOOLS / tool), *flags, *files]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        print(f"{tool} failed:\n{result.stdout}{result.stderr}", flush=True)
    return result.returncode == 0


def sources_of(unit: Path) -> list[Path]:
    """A unity build's unit only includes the folder's files."""
    if unit.parent.name != "Unity":
        return [unit]
    return [Path(name).resolve() for name in re.findall(r'#include "(.*)"', unit.read_text())]


def tidy(build: Path, files: list[str]) -> bool:
    """Checks each unit that the host compiler builds from these files, with its headers."""
    entries = json.loads((build / "compile_commands.json").read_text())
    wanted = {ROOT / name for name in files if name.endswith(".cc")}
    units = {Path(entry["file"]).resolve() for entry in entries}
    chosen = sorted(str(unit) for unit in units if wanted.intersection(sources_of(unit)))
    flags = ["-p", str(build), f"--config-file={ROOT / '.clang-tidy'}", "--quiet"]
    flags += ["--extra-arg=-Wno-everything", "--extra-arg=-Wthread-safety"]
    # clang-tidy's wheel has no omp.h, so it reads GCC's, without an attribute that Clang lacks.
    gcc = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()
    flags += [f"--extra-arg=-idirafter{gcc}", "--extra-arg=-D__malloc__(f)=__malloc__"]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda unit: run("clang-tidy", flags, [unit]), chosen))
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--build", type=Path, help="the build folder; turns clang-tidy on")
    parser.add_argument("--fix", action="store_true", help="rewrite the files")
    args = parser.parse_args()
    files = args.files or project_files()
    native = [name for name in files if name.endswith((".cc", ".h", ".cu", ".cuh", ".proto"))]
    python = [name for name in files if name.endswith(".py") and not name.endswith(GENERATED)]
    passed = [
        run("clang-format", ["-i"] if args.fix else ["--dry-run", "--Werror"], native),
        run("ruff", ["check", "--fix"] if args.fix else ["check"], python),
        run("ruff", ["format"] if args.fix else ["format", "--check"], python),
    ]
    if not args.fix:
        passed.append(run("mypy", [], [name for name in python if not name.startswith("tests/")]))
    if args.build:
        passed.append(tidy(args.build.resolve(), files))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
