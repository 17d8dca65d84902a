import os

import pytest

from instance_manager import InvalidInput
from instance_manager.client.request import submission_of, submissions_in
from instance_manager.client.request.values import parse_array, parse_gpus

CLEAN = "name: no\ncommand: [sleep, 010]\ngpus: H100:2\ntime: 1:30:00\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (2, (2, 0, ())),
        (0.5, (1, 500, ())),
        ("h100", (1, 0, ("h100",))),
        ("H100:8", (8, 0, ("H100",))),
        ("A100|RTX 4090:0.25", (1, 250, ("A100", "RTX 4090"))),
    ],
)
def test_gpus_as_people_type_them(text, expected):
    assert parse_gpus(text) == expected


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.yaml", CLEAN.encode()),
        ("a.yaml", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.yaml", CLEAN.encode("utf-16")),
        ("a.yaml", f"---\n{CLEAN}---\n".replace("[sleep, 010]", "sleep 010").encode()),
        ("a.json", b'{\t"name":"no","command":["sleep","010"],"gpus":"H100:2","time":"90m"}'),
    ],
)
def test_a_file_gives_its_values_as_typed_however_it_was_saved(tmp_path, file, content):
    (tmp_path / file).write_bytes(content)

    (entry,) = submissions_in(tmp_path / file)

    assert (entry.spec.name, entry.spec.command) == ("no", ["sleep", "010"])
    assert (entry.spec.resources.gpus, entry.spec.time_limit_seconds) == (2, 5400)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no workload"),
        ("command: [a]\ngpus:\n", "'gpus' is empty"),
        ("command: [a]\ngpus: 1\ngpus: 2\n", "given twice"),
        ("command: [a]\nreplicas: many\n", "replicas"),
        ("command: a > b\n", "no shell"),
        ("command: [a\ngpus: 1\n", "line 2"),
        ("name:\xa0a\ncommand: b\n", "line 1 has a no-break space"),
        ("command: a\nenv:\n\tA: b\n", "line 3 is indented with a tab"),
        ("just words\n", "key: value"),
    ],
)
def test_a_faulty_file_is_refused_with_its_name_and_the_cause(tmp_path, content, cause):
    (tmp_path / "a.yaml").write_bytes(content.encode())

    with pytest.raises(InvalidInput, match=rf"a\.yaml.*{cause}"):
        submissions_in(tmp_path / "a.yaml")


def test_arrays_as_slurm_writes_them():
    assert parse_array("0-6:3, 10%2") == ((0, 3, 6, 10), 2)
    for wrong in ("", "5-1", "1-", "0-9%0", "a", "0-999999999"):
        with pytest.raises(InvalidInput, match="array"):
            parse_array(wrong)


@pytest.mark.parametrize("value", ["!secret", "&secret", "*secret"])
def test_a_value_that_yaml_would_swallow_is_refused_and_not_repeated(tmp_path, value):
    (file := tmp_path / "job.yaml").write_text(f"command: x\nenv:\n  PASSWORD: {value}\n")

    with pytest.raises(InvalidInput, match=r"line 3 .* put it in quotes$") as refused:
        submissions_in(file)
    assert "secret" not in str(refused.value).replace(str(file), "")


@pytest.mark.parametrize(
    "options",
    [
        {"after": ""},
        {"after": " "},
        {"after": [""]},
        {"after": ["1", None]},
        {"after_any": "1,"},
        {"gpu_uuids": ","},
        {"gpus": ":2"},
        {"gpus": "A100|:2"},
    ],
)
def test_an_empty_value_is_refused_rather_than_dropped(options):
    with pytest.raises(InvalidInput, match="empty"):
        submission_of({"command": ["a"], **options})


def test_an_empty_list_word_or_variable_means_what_it_says():
    entry = submission_of({"command": ["a", ""], "after": [], "env": {"A": ""}})

    assert (entry.spec.command, entry.environment.variables) == (["a", ""], {"A": ""})


def test_a_variable_named_alone_takes_this_shells_value(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "a=b")
    (file := tmp_path / "a.yaml").write_text("command: a\nenv: [TOKEN, A=1, B=2]\n")

    (entry,) = submissions_in(file, {"env": ["B=3"]})
    assert entry.environment.variables == {"TOKEN": "a=b", "A": "1", "B": "3"}

    monkeypatch.delenv("TOKEN")
    with pytest.raises(InvalidInput, match="'TOKEN' is not set here"):
        submissions_in(file)
    assert submissions_in(file, {"env": {"TOKEN": "c"}})[0].environment.variables["TOKEN"] == "c"


def test_the_umask_is_sent_with_the_uid_that_it_is_for():
    before = os.umask(0o027)
    try:
        sent = submission_of({"command": ["a"]}).environment
    finally:
        os.umask(before)

    assert (sent.umask, sent.umask_uid) == (0o027, os.geteuid())


def test_a_deleted_current_folder_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()

    with pytest.raises(InvalidInput, match="current folder has been deleted"):
        submission_of({"command": ["a"]})


def test_a_flag_replaces_one_of_a_files_resources_or_labels_and_leaves_the_rest(tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text("command: x\nresources: {a: 1, b: 2, c: 3}\nlabels: [team=a, run=1]\n")

    (entry,) = submissions_in(file, {"resources": ["b=5,c=0"], "labels": {"run": "2"}})

    assert dict(entry.spec.resources.named_resources) == {"a": 1, "b": 5}
    assert dict(entry.spec.labels) == {"team": "a", "run": "2"}
