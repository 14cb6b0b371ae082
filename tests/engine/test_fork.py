import os
import subprocess
import sys


def test_a_forked_child_answers_or_refuses_and_never_hangs(checkpoint):
    command = [sys.executable, "-m", "tests.support.forking", checkpoint()]
    subprocess.run(command, env=os.environ | {"NUMBA_NUM_THREADS": "2"}, check=True, timeout=600)
