import io
import os
import subprocess
import sys

import pytest

from instance_manager import InvalidInput
from instance_manager.cli.commands.slurm import script_with_directives
from instance_manager.common.workloads.variables import users_variables
from instance_manager.slurm import claims, hostlist, ids
from instance_manager.slurm.__main__ import run
from instance_manager.slurm.install import install
from instance_manager.slurm.sbatch import job, script, soonest_pool

SH = "#!/bin/sh\n"
PLACED = {
    "GIM_WORKLOAD_ID": "15",
    "GIM_ATTEMPT_ID": f"test-{os.getpid()}",
    "GIM_NODE": "n1",
    "GIM_POOL": "main",
    "GIM_GPU_COUNT": "0",
    "GIM_RESTART_COUNT": "0",
}


def options(text, flags="", environ=None, warn=lambda _: None):
    return job.options_of(text, flags.split(), environ or {}, warn)


def translate(flags="", text=SH, environ=None, folder="/w", arguments=(), commands=""):
    given = options(text, flags, environ)
    claim = claims.claim_for(given, lambda _: [claims.NodeOffer(16, 1000, 4)], print)
    submitter = job.Submitter("ann", os.getuid(), 0, "login", str(folder), environ or {}, commands)
    return job.batch_job(text, ["/w/a.sh", *arguments], given, claim, submitter, print)


def start(batch, **placed):
    """Run the job's command as a node would."""
    env = batch.inherited | batch.keywords["env"] | PLACED | placed
    return subprocess.run(batch.command, env=env, capture_output=True)


def variables(flags="", environ=None, **placed):
    printed = start(translate(flags, SH + "exec env -0", environ), **placed).stdout.decode()
    return dict(entry.split("=", 1) for entry in printed.split("\0")[:-1])


@pytest.mark.parametrize(
    ("lines", "name"),
    [
        ('#SBATCH -J "a b" # note', "a b"),
        ("#SBATCH -J a#b", "a"),
        ("#SBATCH -J a\\#'#'\"'\"", "a##'"),
        ("#SBATCH -J a\n\n  # note\n#SBATCH\t--job-name=$b", "$b"),
        ("#SBATCH -J a\nx=1\n#SBATCH -J b", "a"),
        (" #SBATCH -J a\n##SBATCH -J b\n# SBATCH -J c", None),
    ],
)
def test_directives_are_read_as_slurm_reads_them(lines, name):
    assert options(SH + lines).get("job-name") == name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "empty"),
        ("echo\n", "must start with #!"),
        ("#!/bin/sh\r\n", "DOS line breaks"),
        (SH + "\0", "NULL"),
        (SH + "#SBATCH -J a b", "Invalid directive found in batch script: b"),
        (SH + '#SBATCH -J "a', "line 2: Unmatched"),
        (SH + "#SBATCH hetjob", "heterogeneous"),
        (SH + "#PBS -l walltime=1:00:00", "#PBS lines are not supported"),
        (SH + "#SBATCH -d aftercorr:1", "use afterok"),
        (SH + "#SBATCH -d afterok:1?afterok:2", "use afterok"),
        (SH + "#SBATCH -a 0-999999999", "at most 10,000"),
        (SH + "#SBATCH -a 3-1", "Invalid job array"),
        pytest.param(SH + "x" * script.MAX_SCRIPT_BYTES, "at most 512 KiB", id="large"),
    ],
)
def test_a_bad_script_is_refused(text, message):
    with pytest.raises(InvalidInput, match=message):
        script.check(text)
        translate(text=text)


def test_flags_override_variables_which_override_directives():
    text = SH + "#SBATCH -J script -t 1 -p script --no-requeue"
    environ = {"SBATCH_JOB_NAME": "env", "SBATCH_TIMELIMIT": "2", "SBATCH_WAIT": "0"}
    expected = {"job-name": "flag", "time": "2", "partition": "script", "requeue": ""}
    assert options(text, "-J flag --requeue", environ) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"output": "/w/slurm-%j.out", "error": None, "truncate": True, "name": "a.sh"}),
        ("-a 1-5:2%2", {"array": "1,3,5%2", "output": "/w/slurm-%A_%a.out"}),
        ("-J 7 -o %x-%u-%4J-%2t-%q%", {"name": "job-7", "output": "/w/7-ann-%4j-00-%%q%%"}),
        ("-D 1% -e e --open-mode=append", {"error": "/w/1%%/e", "truncate": False}),
        ("-o a\\%j", {"output": "/w/a%%j"}),
        ("-t 10:00 -p big -A lab", {"time": "10m", "pool": "big", "project": "lab"}),
        ("--wait-for-nodes", {"wait_for_nodes": True}),
        ("--signal=USR2", {"warn_signal": "tasks:USR2@60s"}),
        ("--signal=B:10@5 --nice", {"warn_signal": "command:10@5s", "priority": -100}),
        (
            f"-d afterok:1:{ids.job_id('2_3')},afternotok:4,singleton,5",
            {"after": ["1", "2_3"], "after_failure": ["4"], "singleton": True, "after_any": ["5"]},
        ),
    ],
)
def test_options_become_keywords(flags, expected):
    keywords = translate(flags).keywords
    assert {key: keywords[key] for key in expected} == expected


def test_only_a_job_that_counts_tasks_gets_their_number():
    assert "SLURM_NTASKS" not in translate("-N2 -c4 --gres=gpu:2").keywords["env"]
    env = translate("-N2 --ntasks-per-node=3").keywords["env"]
    assert (env["SLURM_NTASKS"], env["SLURM_TASKS_PER_NODE"]) == ("6", "3(x2)")


@pytest.mark.parametrize(
    ("flags", "cpus"),
    [("-N1 --cores=4", 4), ("-N2 -B 2:3:*", 6), ("--cores=4", 1), ("-N1 -n2 --cores=4", 2)],
)
def test_sockets_and_cores_count_the_tasks_of_a_job_that_counts_only_nodes(flags, cpus):
    assert translate(flags).keywords["cpus"] == cpus


def test_of_several_partitions_the_first_that_starts_soonest_is_taken():
    def start_in(pool):
        if pool == "small":
            raise InvalidInput("too few GPUs")
        return {"busy": 500, "idle": 0, "spare": 0}[pool]

    assert soonest_pool("small,busy,idle,spare", start_in) == "idle"
    with pytest.raises(InvalidInput, match="small: too few GPUs"):
        soonest_pool("small,", start_in)


def test_export_passes_on_what_it_names():
    environ = {"A": "1", "B": "2", "SLURM_TMPDIR": "/t"}
    for export, expected in {"ALL,A=3": "3 2 /t", "B,C": "- 2 /t", "NONE": "- - /t"}.items():
        found = variables(f"--export={export}", environ)
        assert " ".join(found.get(name, "-") for name in environ) == expected


def test_a_script_finds_gims_srun_before_any_other(tmp_path):
    ours, other = tmp_path / "ours", tmp_path / "other"
    install(ours)
    install(other)
    for environ in ({}, {"PATH": f"{other}:{ours}"}):
        batch = translate("", SH + "command -v srun", environ, commands=str(ours))
        assert start(batch).stdout.decode() == f"{ours}/srun\n"


def test_a_jobs_variables_do_not_reach_the_work_that_it_submits():
    outer = variables(
        "-n2 -c2 -a 3", {"SLURM_TMPDIR": "/t"}, GIM_ARRAY_ID="15", GIM_ARRAY_INDEX="3"
    )
    assert outer["SLURM_JOB_ID"] == ids.job_id("15_3")
    assert not [name for name in users_variables(outer) if name.startswith("SLURM")]
    inner = variables("", outer)
    assert not inner.keys() & {"SLURM_NTASKS", "SLURM_CPUS_PER_TASK", "SLURM_ARRAY_TASK_ID"}
    assert inner["SLURM_TMPDIR"] == "/t"


@pytest.mark.parametrize("nodes", ["n1,n2", "g08,g09,g10,g12,a,n9,n10,n3,b1", "n2,n1,n01,10.0.0.1"])
def test_the_script_sees_its_nodes_as_slurm_lists_them(nodes):
    found = variables("-N2", {"MASTER_PORT": "7"}, GIM_NODES=nodes, NODE_RANK="0", MASTER_PORT="9")
    assert found["SLURM_JOB_NODELIST"] == hostlist.compress(nodes.split(","))
    assert (found.get("NODE_RANK"), found["MASTER_PORT"]) == (None, "7")


def test_a_script_of_any_bytes_runs_by_its_own_first_line():
    text = "#!/bin/cat -u\n" + "".join(map(chr, range(0xDC80, 0xDD00))) + "é\\n%s\\0101'\n" * 20_000
    assert start(translate(text=text)).stdout == text.encode(errors="surrogateescape")


def test_the_script_is_the_jobs_process_and_has_no_name():
    text = '#!/bin/bash\nf "$@"; echo $PPID; readlink "$0"; exit 3'
    function = {"BASH_FUNC_f%%": '() { echo "$1"; }'}
    done = start(translate(text=text, environ=function, arguments=["a  $b"]))
    argument, parent, copy = done.stdout.decode().splitlines()
    assert (done.returncode, argument, int(parent)) == (3, "a  $b", os.getpid())
    assert copy.endswith("(deleted)")


def test_a_members_files_are_named_by_its_decimal_id(tmp_path):
    (tmp_path / "in03").write_text("hello\n")
    batch = translate("-a 3 -i in%2a -o $x'%j -e e%%", SH + "cat; echo bad >&2", folder=tmp_path)
    for _ in range(2):
        start(batch, GIM_ARRAY_ID="15", GIM_ARRAY_INDEX="3")
    assert (tmp_path / f"$x'{ids.job_id('15_3')}").read_text() == "hello\n"
    assert (tmp_path / "e%").read_text() == "bad\n"


def test_no_requeue_keeps_the_script_from_running_again(tmp_path):
    batch = translate("--no-requeue", SH + "echo $GIM_RESTART_COUNT", folder=tmp_path)
    assert [start(batch, GIM_RESTART_COUNT=count).returncode for count in "01"] == [0, 1]
    assert (tmp_path / "slurm-15.out").read_text() == "0\n"


def test_gim_submit_notices_a_script_with_directives(tmp_path):
    (path := tmp_path / "a.sh").write_text(SH + "#SBATCH -t 5\n")
    commands = (
        [str(path)],
        ["/bin/bash", "-l", str(path)],
        ["cat", str(path)],
        ["sh", "-c", "x" * 999],
    )
    assert [bool(script_with_directives(each)) for each in commands] == [True, True, False, False]


def test_an_array_runs_on_a_real_fleet(shared_site, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIM_CREDENTIALS", str(shared_site.credentials))
    text = (
        SH
        + "#SBATCH -G4 -a 1-2 -p absent,default\necho $CUDA_VISIBLE_DEVICES $SLURM_JOB_PARTITION\n"
    )
    text += "exit $SLURM_ARRAY_TASK_ID\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert run("sbatch", ["--wait", "--parsable"]) == 2
    array = int(capsys.readouterr().out)
    assert (tmp_path / f"slurm-{array}_1.out").read_text() == "0,1,2,3 default\n"
