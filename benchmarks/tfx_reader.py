"""tfx-bsl's side of tables.py. In an environment of its own, it times a read for each line of input."""

import json
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pyarrow.compute as pc
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.coders.example_coder import ExamplesToRecordBatchDecoder


def batches(files, types, epochs, batch_size, threads):
    """What `TFExampleRecord.RecordBatches` does, but with a prefetch, and with decoding on threads."""
    schema = schema_pb2.Schema(feature=[{"name": name, "type": kind} for name, kind in types.items()])
    local = threading.local()  # Threads cannot share a decoder.

    def start():
        local.decoder = ExamplesToRecordBatchDecoder(schema.SerializeToString())

    records = tf.data.TFRecordDataset(files * epochs, buffer_size=1 << 20).batch(batch_size).prefetch(4)
    with ThreadPoolExecutor(threads, initializer=start) as pool:
        pending = deque()
        for payloads in records.as_numpy_iterator():
            pending.append(pool.submit(lambda some: local.decoder.DecodeBatch(some), payloads))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


for line in sys.stdin:
    start, rows, label_sum = time.perf_counter(), 0, 0
    for batch in batches(**json.loads(line)):
        rows += batch.num_rows
        label_sum += pc.sum(batch["label"].flatten()).as_py()
    print(json.dumps([time.perf_counter() - start, rows, label_sum]), flush=True)
