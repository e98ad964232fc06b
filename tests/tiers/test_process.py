import os
import subprocess
import sys

import radixkv
from tests.helpers import Engine


def test_a_forked_child_is_refused(open_store):
    engine = Engine(open_store())
    if (child := os.fork()) == 0:
        try:
            engine.lookup([1])
        except radixkv.Error as error:
            os._exit(0 if "fork" in str(error) else 1)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_opening_a_store_does_not_import_torch(folder):
    code = f"""
import sys, radixkv
radixkv.open("1MiB", {str(folder)!r}, "1MiB").close()
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
