from tools.slurm.option_table import PAGE, current_page


def test_the_manual_lists_every_option_as_the_commands_treat_it():
    assert PAGE.read_text() == current_page(), "run `python -m tools.slurm.option_table`"
