"""The sbatch script under a real Slurm, whose one node is a host of its own."""

import subprocess

import pytest
from support.manifests import DEPLOY
from support.programs import program
from support.training import Run

# Nothing else can reach the node, so its daemons need no keys.
CONFIG = """
ClusterName=test
SlurmctldHost=node
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
StateSaveLocation={folder}/slurmctld
SlurmdSpoolDir={folder}/slurmd
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=node CPUs=3
PartitionName=all Nodes=node Default=YES
"""


@pytest.fixture
def slurm(hosts, image):
    """The environment of the node's users."""
    config = hosts.folder / "slurm.conf"
    config.write_text(CONFIG.format(folder=hosts.folder))
    # The node has no control groups, and this plugin asks for none until it is used.
    config.with_name("cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (hosts.folder / "slurmd").mkdir()
    env = image | {"SLURM_CONF": str(config)}
    hosts.add("node")
    for daemon in ("slurmctld", "slurmd"):
        hosts.start("node", [program(daemon), "-D"], env, label=daemon)
    hosts.await_success("node", ["sh", "-c", "sinfo --noheader --format=%T | grep -qx idle"], env)
    return env


def sbatch(hosts, env, job, steps):
    """Runs the script on two learners and a worker, and returns its exit code and output."""
    script = hosts.folder / "train.sbatch"
    script.write_text((DEPLOY / "slurm/train.sbatch").read_text().replace("#SBATCH --gpus", "#"))
    output = hosts.folder / "job.log"
    flags = [
        "--wait",
        "--nodes=1",
        "--ntasks-per-node=3",
        "--cpus-per-task=1",
        f"--output={output}",
    ]
    command = hosts.command("node", ["sbatch", *flags, script, job, "--set", f"max_steps={steps}"])
    variables = {"LEARNERS": "2", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, env=env | variables, timeout=300).returncode, output.read_text()


def test_the_sbatch_script_trains_and_leaves_nothing_else(hosts, slurm, job_in_data):
    job = job_in_data()
    before = set(job.parent.iterdir())
    code, output = sbatch(hosts, slurm, job, 3)
    assert code == 0, output
    assert set(job.parent.iterdir()) - before == {job.with_name("out")}
    assert [line["step"] for line in Run(job.with_name("out")).metrics] == [1, 2, 3]
    assert "[rank 1]" in output


def test_a_job_without_an_output_dir_resumes(hosts, slurm, job_in_data):
    job = job_in_data(output_dir=None)
    for steps in (1, 2):
        code, output = sbatch(hosts, slurm, job, steps)
        assert code == 0, output
    assert "step 1/2" not in output
    assert [line["step"] for line in Run(job.parent / "runs/job").metrics] == [1, 2]
