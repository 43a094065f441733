"""The timer of whole runs."""

from benchmark import whole_run
from sajrip_utils import flags


def test_the_flags_after_the_two_dashes_reach_the_script():
    options = flags.parse(whole_run.Options, argv=["--rows", "50", "--", "--total-timesteps", "3"])
    assert (options.rows, options.script_flags) == (50, ("--total-timesteps", "3"))
    assert flags.parse(whole_run.Options, argv=[]) == whole_run.Options()
