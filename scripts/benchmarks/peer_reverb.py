"""Reverb's server in a process of its own: `peer_reverb.py DATA.npy SPAN STRIDE CHUNK BATCH`.

Its server listens on every interface, so this expects a new network namespace.
"""

import contextlib
import fcntl
import json
import multiprocessing
import os
import socket
import struct
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import numpy as np
from commands import resident_mib
from rounds import LEAD_IN_SECONDS, rate_of

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS, IFF_UP


def serve(pipe: Connection) -> None:
    import reverb

    table = reverb.Table(
        "table",
        reverb.selectors.Prioritized(0.6),
        reverb.selectors.Fifo(),
        1_000_000,
        reverb.rate_limiters.MinSize(1),
    )
    server = reverb.Server([table])
    pipe.send(server.port)
    with contextlib.suppress(EOFError):
        pipe.recv()
    os._exit(0)


def main(path: str, span: int, stride: int, chunk: int, batch: int) -> None:
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    address = f"127.0.0.1:{ours.recv()}"
    import reverb
    import tensorflow as tf

    data, client, rng = np.load(path), reverb.Client(address), np.random.default_rng(0)
    before, started = resident_mib(server.pid), time.perf_counter()
    with client.trajectory_writer(num_keep_alive_refs=span + chunk) as writer:
        for t, observation in enumerate(data):
            writer.append({"obs": observation, "action": np.int32(1), "reward": np.float32(0)})
            if t == 0:
                for key in ("obs", "action", "reward"):
                    writer.configure(
                        (key,), num_keep_alive_refs=span + chunk, max_chunk_length=chunk
                    )
            if t >= span and t % stride == 0:
                writer.create_item("table", 1.0, {k: v[-span:] for k, v in writer.history.items()})
        writer.flush()
    facts = {
        "inserted_per_second": len(data) / (time.perf_counter() - started),
        "bytes_per_step": (resident_mib(server.pid) - before) * 2**20 / len(data),
    }

    dtypes = {"obs": tf.as_dtype(data.dtype), "action": tf.int32, "reward": tf.float32}
    shapes = dict.fromkeys(("action", "reward"), tf.TensorShape([span]))
    shapes["obs"] = tf.TensorShape((span, *data.shape[1:]))

    def cycle_over(streams: int) -> Callable[[], int]:
        @tf.autograph.experimental.do_not_convert
        def stream(_: object = None) -> object:
            return reverb.TrajectoryDataset(address, "table", dtypes, shapes, 2 * batch).batch(
                batch
            )

        several = tf.data.Dataset.range(streams).interleave(
            stream, streams, num_parallel_calls=streams, deterministic=False
        )
        batches = (several if streams > 1 else stream()).prefetch(2).as_numpy_iterator()

        def cycle() -> int:
            keys = next(batches).info.key.tolist()
            client.mutate_priorities(
                "table", dict(zip(keys, rng.random(batch).tolist(), strict=True))
            )
            return batch

        return cycle

    def steady_rate(cycle: Callable[[], int], seconds: float) -> float:
        rate_of(cycle, LEAD_IN_SECONDS)
        rate = rate_of(cycle, seconds)
        time.sleep(LEAD_IN_SECONDS)  # its queues fill again, which the next side must not pay for
        return rate

    # It gets the faster of one stream of samples, and one for each CPU.
    cycles = {streams: cycle_over(streams) for streams in {1, len(os.sched_getaffinity(0))}}
    facts["streams"] = max(cycles, key=lambda streams: steady_rate(cycles[streams], 2))
    print(json.dumps(facts), flush=True)
    for seconds in sys.stdin:
        print(steady_rate(cycles[facts["streams"]], float(seconds)), flush=True)
    server.kill()
    os._exit(0)  # its threads would keep it alive


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
