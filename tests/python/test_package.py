"""The package as users get it."""

import re
import shutil
import subprocess
import sys

from support.paths import ROOT


def test_the_generated_messages_match_the_protos(tmp_path):
    subprocess.run(
        [sys.executable, ROOT / "tools/generate_python.py", "--out", tmp_path], check=True
    )
    files = list(tmp_path.rglob("*_pb2.py*"))
    assert files
    for file in files:
        kept = ROOT / "python/src" / file.relative_to(tmp_path)
        # The rest of a module depends on the system's protoc.
        part = r".+" if file.suffix == ".pyi" else r"AddSerializedFile.+"
        same = re.findall(part, kept.read_text()) == re.findall(part, file.read_text())
        assert same, "run tools/generate_python.py"


def test_pip_installs_it_typed_and_it_imports_no_torch(tmp_path):
    source, site = shutil.copytree(ROOT / "python", tmp_path / "source"), tmp_path / "site"
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    pip = [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source]
    subprocess.run(pip, check=True)
    assert (site / "cohort/py.typed").exists()
    assert (site / "cohort/v1/job_pb2.pyi").exists()
    assert (site / "bin/cohort-reward-server").exists()
    program = (
        "import sys, cohort.reward_server; cohort.Client;"
        "print(cohort.__file__, {'torch', 'numpy'} & sys.modules.keys())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=site, text=True)
    assert output == f"{site / 'cohort/__init__.py'} set()\n"
