import os
import random
import signal
import subprocess
import sys
import time

import pytest

from tests.helpers import BLOCK, Engine, prompt, wait_until


@pytest.mark.long
def test_sixteen_clients_and_a_sidecar_killed_and_paused_at_random(
    start_sidecar, connect, socket_path, free_port, folder, tmp_path, cleanup
):
    addresses = [f"unix:{socket_path}", f"127.0.0.1:{free_port}"]
    sizes = ("--host-size", 48 * BLOCK, "--disk-size", 120 * BLOCK)
    sidecar = start_sidecar("--listen", ",".join(addresses), "--disk-path", folder, *sizes)
    (logs := tmp_path / "clients").mkdir()
    command = [sys.executable, "-m", "tests.sidecar.chaos_client", logs]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    forker = cleanup.enter_context(subprocess.Popen(command, **pipes))

    def start_client(number):
        print(addresses[number % 4 == 3], file=forker.stdin, flush=True)
        return int(forker.stdout.readline())

    def signal_all(number):
        for client in clients:
            os.kill(client, number)

    def log_of(client):
        path = logs / f"{client}.log"
        return path.read_text() if path.exists() else ""

    def wait_for_every_client_to_hit():
        for client, seen in [(client, len(log_of(client))) for client in clients]:
            wait_until(lambda c=client, n=seen: set(log_of(c)[n:]) & set("hdW"), 90)

    clients = [start_client(number) for number in range(16)]
    cleanup.callback(signal_all, signal.SIGKILL)
    wait_for_every_client_to_hit()
    dice = random.Random(0)
    events = ["kill client"] * 12 + ["pause client"] * 10 + ["resume clients"] * 6
    events += ["kill sidecar", "pause sidecar"] * 2
    for event in dice.sample(events, len(events)):
        time.sleep(dice.uniform(0.1, 0.7))
        number = dice.randrange(16)
        if event == "kill client":
            os.kill(clients[number], signal.SIGKILL)
            clients[number] = start_client(number)
        elif event == "pause client":
            os.kill(clients[number], signal.SIGSTOP)
        elif event == "resume clients":
            signal_all(signal.SIGCONT)
        elif event == "kill sidecar":
            sidecar.kill()
            sidecar.start()
        else:
            sidecar.pause()
            time.sleep(3)
            sidecar.resume()
    signal_all(signal.SIGCONT)
    wait_for_every_client_to_hit()
    signal_all(signal.SIGKILL)

    everything = "".join(path.read_text() for path in logs.iterdir())
    assert "W" not in everything, everything[everything.index("W") :][:3000]
    assert min(map(everything.count, "hd")) > 100
    store = connect(addresses[0])
    wait_until(
        lambda: not ((s := store.stats()).pins or s.host.reserved_bytes or s.disk.reserved_bytes)
    )
    assert store.stats().faults.damaged_blocks == 0
    assert Engine(store).save(prompt(99, 48)) == 48
    assert Engine(store).load(prompt(99, 48)) == {"host": 48}
    assert "Traceback" not in sidecar.log
