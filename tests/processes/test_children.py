"""Finding the processes that user code leaves behind, and no others."""

import os
import subprocess
import sys

from support.commands import until

from qtroupe.processes.own_process import Tag, kill


def test_a_tag_finds_what_left_the_session_and_the_family_and_nothing_else():
    ours, unused = Tag(), Tag()
    assert list(ours.bearers()) == []
    with subprocess.Popen(["sleep", "60"], env=os.environ | Tag().variables) as bystander:
        orphan = subprocess.check_output(
            ["sh", "-c", "sleep 60 >/dev/null & echo $!"],
            env=os.environ | ours.variables,
            start_new_session=True,
        )
        found = until(lambda: list(ours.bearers()))
        assert [one.pid for one in found] == [int(orphan)] and list(unused.bearers()) == []
        kill(found)
        until(lambda: not list(ours.bearers()))
        assert bystander.poll() is None
        bystander.kill()


def test_a_command_spares_the_children_that_it_has_from_a_shell():
    code = (
        "from qtroupe.processes.own_process import own_process; own_process(); print('all of it')"
    )
    script = 'exec "$0" -c "$1" > >(lines=$(cat); echo "$lines")'
    assert subprocess.check_output(["bash", "-c", script, sys.executable, code]) == b"all of it\n"
