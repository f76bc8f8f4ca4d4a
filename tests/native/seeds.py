"""Write the fuzzer's first inputs into a folder: valid records under many schemas, frames and pixels."""

import random
import sys
from pathlib import Path

from aiotfrec import encode_sequence_example
from aiotfrec._format.framing.frames import frame

rng = random.Random(0)


def values(kind, counts=(0, 1, 1, 2, 3, 90, 600)):
    count, bits = rng.choice(counts), rng.choice([6, 16, 27, 55, 63])
    makers = [
        lambda: rng.randbytes(rng.randrange(4)),
        rng.random,
        lambda: rng.getrandbits(bits) - (bits == 63) * 2**62,
    ]
    return [makers[kind]() for _ in range(count)]


folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
for number in range(600):
    parameters, context, lists = [rng.randrange(256)], {}, {}
    is_table = parameters[0] % 4 == 3
    for key in ("a", "a_name_whose_middle_no_look_covers" if is_table else "", "a_longer_name"):
        kind, layout = rng.randrange(3), rng.randrange(5)
        is_scalar = is_table and rng.random() < 0.7  # These have templates.
        parameters += (
            [kind, rng.randrange(64) * 4 + 1] if is_scalar else [kind + 3 * layout, rng.randrange(256)]
        )
        if is_scalar:
            context[key] = values(kind, [1])
        elif layout == 3:
            lists[key] = [values(kind) for _ in range(rng.randrange(3))]
        else:
            context[key] = values(kind)
    parameters += [rng.randrange(256), 1 << rng.randrange(8)] * is_table
    record = encode_sequence_example(context, lists)
    (folder / f"seed-{number}").write_bytes(
        bytes(parameters) + (record if parameters[0] % 4 else frame(record) * 2)
    )
