"""Whether the resident memory of examples/robot_episodes.py stays flat. It needs TensorFlow Datasets.

python benchmarks/robot_memory.py [--minutes 10]
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from measure import memory_bytes, print_header, print_row

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from robot_episodes import robot_frames, write_data_sets

EPOCH_FRAMES = 250_000  # for each source, so that its groups fill several times before an epoch ends one
FRAMES_PER_EPISODE = 15  # on average, counting the episodes that are dropped
TOLERANCE = 0.05
MIB = 1 << 20


def watch(batches, minutes):
    """Print a row each half minute (in a short run, more often). Return the mean MiB of each period."""
    period = min(30, minutes * 60 / 8)
    print_header("Seconds", "Frames", "Resident MiB, mean", "Highest")
    next(batches)  # It waits for the first groups.
    start, frames, samples, means = time.monotonic(), 0, [], []
    for batch in batches:
        frames += len(batch["action"])
        samples.append(memory_bytes("VmRSS") / MIB)
        if (seconds := time.monotonic() - start) >= period * (len(means) + 1):
            means.append(statistics.fmean(samples))
            print_row(f"{seconds:.0f}", f"{frames:,}", f"{means[-1]:.0f}", f"{max(samples):.0f}")
            samples = []
            if len(means) >= round(minutes * 60 / period):
                break
    return means


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--episodes", type=int, default=300, help="to write for each data set")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # In another process, so that TensorFlow's memory is not counted.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            weights = pool.submit(write_data_sets, folder, arguments.episodes).result()
        # TFDS writes slowly, so the split repeats. Each repeat is read anew, and takes memory of its own.
        split = "+".join(["train"] * (EPOCH_FRAMES // (FRAMES_PER_EPISODE * arguments.episodes) + 1))
        with robot_frames(weights, split) as batches:
            means = watch(batches, arguments.minutes)
    quarter = len(means) // 4  # The first is left out: the groups are still filling.
    early, late = statistics.fmean(means[quarter : 2 * quarter]), statistics.fmean(means[-quarter:])
    flat = late <= early * (1 + TOLERANCE)
    print(
        f"\n{'Flat' if flat else 'Not flat'}: {early:.0f} MiB in the second quarter, {late:.0f} in the last"
    )
    return 0 if flat else 1


if __name__ == "__main__":
    sys.exit(main())
