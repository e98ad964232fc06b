"""The sidecar's events, and those that the connector passes on, under vLLM's own decoder."""

import zmq
from msgspec.msgpack import Decoder
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch

import radixkv
from tests.engines.vllm.engine import connector
from tests.engines.vllm.models import prompt
from tests.helpers import Engine, wait_until


def replayed(endpoint):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo, socket.linger = 30_000, 0
        socket.connect(endpoint)
        socket.send_multipart((b"", bytes(8)))
        while batch := socket.recv_multipart()[-1]:
            yield from Decoder(KVEventBatch).decode(batch).events


def in_ram(endpoint):
    held = {}
    for event in replayed(endpoint):
        if isinstance(event, BlockStored) and event.medium == "CPU":
            for at, each in enumerate(event.block_hashes):
                held[each] = event.token_ids[at * event.block_size :][: event.block_size]
        elif isinstance(event, BlockRemoved) and event.medium == "CPU":
            for each in event.block_hashes:
                del held[each]
    return [token for block in held.values() for token in block]


def test_a_router_learns_of_the_sidecar_s_blocks(run_sidecar, run_engine, model, socket_path):
    ours, vllms = (
        {n: f"ipc://{socket_path}.{who}.{n}" for n in ("events", "events_replay")} for who in "ab"
    )
    run_sidecar(host_size="32MiB", **ours)
    transfer = connector(socket_path)
    transfer["kv_connector_extra_config"].update(ours)
    publishing = KVEventsConfig(
        enable_kv_cache_events=True,
        endpoint=vllms["events"],
        replay_endpoint=vllms["events_replay"],
    )
    engine = run_engine(model, kv_transfer_config=transfer, kv_events_config=publishing)

    def router_sees(expected):
        engine.generate(prompt(0, 3), max_tokens=1)  # vLLM publishes only when it steps.
        return in_ram(vllms["events_replay"]) == expected

    with radixkv.connect(f"unix:{socket_path}") as store:
        Engine(store, "another model").save([1, 2, 3, 4])
        engine.generate(tokens := prompt(1, 70))
        wait_until(lambda: in_ram(ours["events_replay"]) == [1, 2, 3, 4, *tokens[:64]])
        wait_until(lambda: router_sees(tokens[:64]), 60)
        store.clear()
        wait_until(lambda: router_sees([]), 60)
