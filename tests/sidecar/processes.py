"""Real sidecar processes."""

import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.helpers import wait_until


def command(*arguments):
    return [sys.executable, "-m", "radixkv", *map(str, arguments)]


class SidecarProcess:
    def __init__(self, log: Path, *flags, **popen):
        self._log, self._flags, self._popen = log, flags, popen
        self.start()

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command("sidecar", *self._flags), stderr=log, **self._popen
            )
        wait_until(lambda: "ready on" in self.log or self.process.poll() is not None, 60)
        assert self.process.poll() is None, self.log
        self.addresses = re.search(r"ready on (.*) with", self.log)[1].split(" and ")

    @property
    def log(self):
        return self._log.read_text()

    def pause(self):
        pause(self.process)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def terminate(self):
        self.process.terminate()
        return self.process.wait(30)


def pause(process):
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: "State:\tT" in Path(f"/proc/{process.pid}/status").read_text())
