"""Write the fuzzer's first inputs into a folder: valid records under many schemas, frames and pixels."""

import random
import sys
from pathlib import Path

from aiotfrec import encode_sequence_example
from aiotfrec._format.framing.frames import frame

rng = random.Random(0)


def values(kind):
    count, bits = rng.choice([0, 1, 1, 2, 3, 90, 600]), rng.choice([6, 16, 27, 63])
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
    for key in ("a", "", "a_longer_name"):
        kind, layout = rng.randrange(3), rng.randrange(5)
        parameters += [kind + 3 * layout, rng.randrange(256)]
        if layout == 3:
            lists[key] = [values(kind) for _ in range(rng.randrange(3))]
        else:
            context[key] = values(kind)
    record = encode_sequence_example(context, lists)
    (folder / f"seed-{number}").write_bytes(
        bytes(parameters) + (record if parameters[0] % 4 else frame(record) * 2)
    )
