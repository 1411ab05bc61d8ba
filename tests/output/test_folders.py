import os
import subprocess
import sys

from ghostprefix.output.files import drafted

KILLED = """
import os, pathlib, sys
from ghostprefix.output.files import drafted
with drafted(pathlib.Path(sys.argv[1]), "model") as draft:
    draft.mkdir()
    (draft / "weights").touch()
    os._exit(9)
"""


def test_a_killed_draft_is_in_plain_sight_until_the_next_removes_it_and_a_live_one_is_spared(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path / "a"])
    assert os.listdir(tmp_path) == ["a.ghostprefix-draft"]
    with drafted(tmp_path / "b", "model") as live:
        live.mkdir()
        with drafted(tmp_path / "c", "model") as other:
            other.mkdir()
    assert sorted(os.listdir(tmp_path)) == ["b", "c"]
