"""Finding the processes that user code leaves behind, and no others."""

import os
import subprocess

from commands import until

from qtroupe.core.children import Tag, kill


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
