"""The peak memory and the time of `aiotfrec convert --shuffle`, as a process of its own."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import aiotfrec

from measure import print_header, print_row

LIMIT_MIB = 600
PATTERN_BYTES = 4 << 20


def write_source(path, size, record_bytes, examples):
    """Repeat a few MiB of records, whose lengths vary around `record_bytes`. Return their number."""
    rng = np.random.default_rng(0)
    count = max(PATTERN_BYTES // (record_bytes + 16), 1)
    with aiotfrec.TFRecordWriter(path) as writer:
        for length in rng.integers(record_bytes // 2, record_bytes * 3 // 2 + 1, count):
            writer.write({"data": rng.bytes(length)} if examples else rng.bytes(length))
    pattern = path.read_bytes()
    repeats = max(round(size / len(pattern)), 1)
    with path.open("ab") as file:
        for _ in range(repeats - 1):
            file.write(pattern)
    return count * repeats


def convert(source, target):
    """Return the records written, the peak resident MiB, and the seconds."""
    command = [sys.executable, "-m", "aiotfrec", "convert", source, target, "--shuffle=1"]
    command += [] if target.suffix == ".parquet" else ["--shards=16"]
    start = time.perf_counter()
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, "the conversion failed"
    peak = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return json.loads(output)["records"], peak, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gigabytes", type=float, nargs="?", default=4, help="the size of the data set")
    parser.add_argument("--record-bytes", type=int, nargs="+", default=[16, 1000, 100_000, 20_000_000])
    parser.add_argument("--folder", default="/var/tmp", help="on a disk, with room for three times the data")
    parser.add_argument("--parquet", action="store_true", help="go to Parquet, and back")
    arguments = parser.parse_args()

    print_header("Mean record, bytes", "Records", "GB", "To", "Peak MiB", "Seconds")
    peaks = []
    for record_bytes in arguments.record_bytes:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            source = Path(folder, "source.tfrecord")
            records = write_source(source, arguments.gigabytes * 1e9, record_bytes, arguments.parquet)
            shape = f"{record_bytes:,}", f"{records:,}", f"{source.stat().st_size / 1e9:.2f}"
            for name in ["all.parquet"] * arguments.parquet + ["shards"]:
                written, peak, seconds = convert(source, target := Path(folder, name))
                assert written == records
                print_row(*shape, name, f"{peak:.0f}", f"{seconds:.1f}")
                peaks.append(peak)
                source.unlink(missing_ok=True)
                source = target
    if max(peaks) >= LIMIT_MIB:
        sys.exit(f"The peak must stay under {LIMIT_MIB} MiB")


if __name__ == "__main__":
    main()
