"""Generate conformance cases, with TensorFlow as the oracle. See ../README.md."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from framing_cases import framing_rows
from parse_cases import list_cases, message_cases, sequence_cases, spec_cases, unknown_field_cases
from parsers import judge
from random_cases import random_case
from sampler import Sampler
from specs import Json

RANDOM_CASES = 150


def parse_rows(seed: int) -> Iterator[Json]:
    groups = list_cases, spec_cases, message_cases, unknown_field_cases, sequence_cases
    for group in groups:
        yield from map(judge, group(Sampler(f"{seed}:{group.__name__}")))
    rng = Sampler(f"{seed}:random")
    for index in range(RANDOM_CASES):
        while not (row := judge(random_case(rng, index)))["protobuf_agrees"]:
            print(f"redrawing {row['name']}: the parsers disagree")
        yield row


def write_rows(path: Path, rows: Iterator[Json]) -> None:
    lines = [json.dumps(row, separators=(",", ":"), allow_nan=False) for row in rows]
    path.write_text("[\n" + ",\n".join(lines) + "\n]\n")
    print(f"{path}: {len(lines)} cases from TensorFlow {tf.__version__}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate conformance cases.")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seed", type=int, required=True, metavar="N")
    args = parser.parse_args()
    (args.out / "framing").mkdir(parents=True, exist_ok=True)
    write_rows(args.out / "parse_cases.json", parse_rows(args.seed))
    write_rows(args.out / "framing_cases.json", framing_rows(args.seed, args.out))


if __name__ == "__main__":
    main()
