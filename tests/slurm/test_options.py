import pytest

from instance_manager import InvalidInput
from instance_manager.slurm.options import Asked, accept, harmless, honoured, parse, refused, scan

TABLE = [
    *honoured("t|time= time-min= W|wait H|hold k|no-kill[=]"),
    *harmless("mail-type= mail-user=", "no mail"),
    *refused("reboot", "do it by hand"),
]


@pytest.mark.parametrize(
    ("line", "options", "operands"),
    [
        ("--time=5 a --wait", {"time": "5"}, ["a", "--wait"]),
        ("--time -1 --time-m 2", {"time": "-1", "time-min": "2"}, []),
        ("-WHt5 -t 6", {"wait": "", "hold": "", "time": "6"}, []),
        ("--no-kill off", {"no-kill": ""}, ["off"]),
        ("-koff -- -W", {"no-kill": "off"}, ["-W"]),
        ("- -W", {}, ["-", "-W"]),
    ],
)
def test_a_command_line_is_read_as_getopt_long_reads_it(line, options, operands):
    assert parse(TABLE, line.split()) == (options, operands)


def test_options_may_follow_operands_where_a_command_permutes():
    assert parse(TABLE, ["a", "-W", "b"], permute=True) == ({"wait": ""}, ["a", "b"])


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--ti=1", "ambiguous"),
        ("--nope", "unrecognized option '--nope'"),
        ("-z", "invalid option"),
        ("-t", "requires an argument"),
        ("--wait=1", "doesn't allow"),
        ("--reb", "--reboot is not supported; do it by hand"),
    ],
)
def test_a_bad_option_is_refused_by_name(word, message):
    with pytest.raises(InvalidInput, match=message):
        parse(TABLE, [word])


def test_harmless_options_get_one_warning():
    warnings = []
    accept(
        scan(TABLE, ["--mail-type=END", "--mail-user=a", "--mail-type=FAIL"])[0], warnings.append
    )
    assert warnings == ["--mail-type and --mail-user are ignored: no mail"]


def test_every_command_answers_for_its_version():
    with pytest.raises(Asked, match="version"):
        parse([], ["-V"])
