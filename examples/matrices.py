"""Store float matrices both flattened and as raw bytes, and read each back to its shape."""

import tempfile

import numpy as np

import aiotfrec

FEATURES = {
    "flat": aiotfrec.FixedLenFeature([2, 3], "float32"),
    "raw": aiotfrec.RawFeature([2, 3], "float64"),
}

with tempfile.TemporaryDirectory() as folder:
    with aiotfrec.TFRecordWriter(f"{folder}/matrices.tfrecord") as writer:
        for matrix in np.arange(12).reshape(2, 2, 3) / 4:
            # A float list is always float32. Raw bytes keep any dtype.
            writer.write({"flat": matrix, "raw": matrix.tobytes()})

    for (record,) in aiotfrec.records(folder, batch_size=1):
        for name, matrix in aiotfrec.parse_single_example(record, FEATURES).items():
            print(name, matrix.dtype, matrix.tolist())
