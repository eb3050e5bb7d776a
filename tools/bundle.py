"""Packs a build so that it runs on another machine, given only the pinned wheels.

Each form is the tree of `cmake --install`, with Debian's libraries in lib/cohort. The bundle is a
folder that also holds the tests and benchmarks, under share/cohort as in a checkout, and whose
binaries are packed until cohort-setup has run. The archive is
a .tar.gz without them, and the program is the folder that goes in the wheel.
"""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MAX_BUNDLE_MIB = 45

# The host keeps these up to date: its C and C++ runtimes, its TLS libraries, and the other
# libraries that apt and Python themselves need on Debian and Ubuntu.
HOST_LIBRARY = re.compile(
    r"ld-linux|lib(c|m|mvec|dl|rt|pthread|resolv|util|gcc_s|stdc\+\+"
    r"|ssl|crypto|gnutls|nettle|hogweed|gmp|idn2|z|lzma|zstd|sqlite3)\.so"
)
# All that a manylinux wheel may count on.
MANYLINUX_LIBRARY = re.compile(
    r"ld-linux|lib(c|m|mvec|dl|rt|pthread|resolv|util|gcc_s|stdc\+\+|z)\.so"
)
# The first has a large sanitizer runtime, and a machine with a GPU has no use for the others.
LEFT_OUT = {"races_test", "sim_gpu", "emulator_test"}
# The program loads it only when a file needs it.
COLUMNAR = "lib/cohort/libcohort_columnar.so"
# It is packed with the test programs, which alone load it.
TESTS_LIBRARY = "libwithout_tensors.so"
SOURCES = shutil.ignore_patterns("*.cc", "*.h", "*.cu", "*.cuh", "CMakeLists.txt", "__pycache__")


def run(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def libraries_of(binaries: list[Path], build: Path, hosts: re.Pattern[str]) -> dict[str, Path]:
    """Returns what the binaries load at any remove, but for the host's and the wheels' own."""
    found: dict[str, Path] = {}
    for binary in binaries:
        paths = dict(re.findall(r"(\S+) => (/.*) \(0x", run("ldd", binary.resolve())))
        pending = [binary]
        while pending:
            for name in run("patchelf", "--print-needed", pending.pop()).split():
                if name in found or hosts.match(name):
                    continue
                path = Path(paths[name]).resolve()
                if path.is_relative_to(build) or "site-packages" not in path.parts:
                    found[name] = path
                    pending.append(path)
    return found


def place(binary: Path, target: Path, prefix: Path, folders: str) -> None:
    """Copies one of Cohort's binaries. `folders` is the search path of a library in lib/cohort."""
    target.parent.mkdir(parents=True, exist_ok=True)
    run("strip", "-o", target, binary)
    up = "/.." * len(target.parent.relative_to(prefix).parts)
    search = folders.replace("$ORIGIN", f"$ORIGIN{up}/lib/cohort")
    if target.parent.name == "test":
        search += ":$ORIGIN"
    # Unlike RUNPATH, RPATH also serves Debian's libraries, which can then stay as they are.
    run("patchelf", "--force-rpath", "--set-rpath", search, target)


def write_licences(libraries: list[Path], target: Path) -> None:
    listing = run("dpkg-query", "--search", "*-linux-gnu/lib*.so*").splitlines()
    owners = {line.rpartition("/")[2]: line.partition(":")[0] for line in listing}
    with tarfile.open(target, "w:xz", dereference=True) as archive:
        for package in sorted({owners[path.name] for path in libraries}):
            if (text := Path("/usr/share/doc") / package / "copyright").exists():
                archive.add(text, f"licences/{package}")


def assemble(
    build: Path, prefix: Path, with_tests: bool, hosts: re.Pattern[str] = HOST_LIBRARY
) -> None:
    run("cmake", "--install", build, "--prefix", prefix, "--component", "program")
    share = prefix / "share/cohort"
    shutil.copy(ROOT / "README.md", share)
    shutil.copytree(ROOT / "requirements", share / "requirements", dirs_exist_ok=True)
    shutil.copy(ROOT / "tools/cohort-setup", prefix / "bin")
    binaries = {build / "cohort": prefix / "bin/cohort", build / COLUMNAR: prefix / COLUMNAR}
    if with_tests:
        shutil.copy(ROOT / "tools/cohort-test", prefix / "bin")
        shutil.copy(ROOT / "pytest.ini", share)
        for folder in ("tests", "bench", "tools"):
            shutil.copytree(ROOT / folder, share / folder, ignore=SOURCES)
        for program in [*build.glob("test/**/*"), *build.glob("benchmark/*")]:
            if program.is_file() and LEFT_OUT.isdisjoint(program.relative_to(build).parts):
                binaries[program] = share / "build" / program.relative_to(build)
        (share / "build").mkdir()
        (share / "build/cohort").symlink_to("../../../bin/cohort")

    debian = []
    for name, path in libraries_of(list(binaries), build, hosts).items():
        if name == TESTS_LIBRARY:
            binaries[path] = share / "build/test" / name
        elif path.is_relative_to(build):
            binaries[path] = prefix / "lib/cohort" / name
        else:
            shutil.copy(path, prefix / "lib/cohort" / name)
            debian.append(path)
    folders = run("patchelf", "--print-rpath", build / "lib/cohort/libcohort_runtime.so").strip()
    for binary, target in binaries.items():
        place(binary, target, prefix, folders)
    write_licences(debian, share / "licences.tar.xz")


def make_bundle(build: Path, output: Path) -> None:
    prefix = output / "cohort-bundle"
    shutil.rmtree(prefix, ignore_errors=True)
    assemble(build, prefix, with_tests=True)
    binaries = ["bin/cohort", "lib", "share/cohort/build/test", "share/cohort/build/benchmark"]
    packed = prefix / "binaries.txz"
    run("tar", "-C", prefix, "--remove-files", "-Ixz -6 -T0", "-cf", packed, *binaries)
    size = sum(path.lstat().st_size for path in prefix.rglob("*")) / 2**20
    print(f"{prefix} ({size:.1f} MiB)")
    if size >= MAX_BUNDLE_MIB:
        sys.exit(f"The bundle must stay under {MAX_BUNDLE_MIB} MiB.")


def make_archive(build: Path, output: Path) -> None:
    version = run(build / "cohort", "--version").split()[1]
    name = f"cohort-{version}-linux-{platform.machine()}"
    archive = output / f"{name}.tar.gz"
    with tempfile.TemporaryDirectory(dir=output) as scratch:
        assemble(build, Path(scratch) / name, with_tests=False)
        run("tar", "--owner=0", "--group=0", "-C", scratch, "-czf", archive, name)
    print(archive)


def make_program(build: Path, output: Path) -> None:
    assemble(build, output, with_tests=False, hosts=MANYLINUX_LIBRARY)
    (output / "bin/cohort-setup").unlink()
    shutil.rmtree(output / "share/cohort/python")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    forms = {"bundle": make_bundle, "archive": make_archive, "program": make_program}
    parser.add_argument("form", choices=forms)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--output", type=Path, default=ROOT / "dist")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    forms[args.form](args.build.resolve(), args.output.resolve())


if __name__ == "__main__":
    main()
