"""The seeded source of everything that differs between two sets of cases."""

import math
import random
import string
from typing import Any

from specs import Json, ParseCase, Spec, to_json
from wire import BYTES, FLOAT, INT, entry, feature, feature_lists, features, steps, tag, varint

WIRE_TYPES = {"varint": 0, "fixed64": 1, "delimited": 2, "group": 3, "fixed32": 5}
INT_EDGES = (-(2**63), 2**63 - 1, -1, 0, 127, 128, 2**31, 2**32, 2**53 + 1)
FLOAT_EDGES = {
    "quiet_nans": (0x7FC00000, 0xFFC00000, 0x7FC12345, 0xFFFFFFFF),
    "infinities": (0x7F800000, 0xFF800000, 0x7F7FFFFF),
    "signed_zeros": (0x80000000, 0),
    "denormals": (1, 0x007FFFFF, 0x80000001),
}


class Sampler(random.Random):
    """Seeded names, values and ordinary records."""

    def key(self) -> str:
        return "".join(self.choices(string.ascii_lowercase, k=self.randint(5, 9)))

    def values(self, dtype: str, count: int) -> list[Any]:
        return [self.value(dtype) for _ in range(count)]

    def value(self, dtype: str) -> Any:
        if dtype == BYTES:
            return self.randbytes(self.randint(1, 12))
        if dtype == FLOAT:
            return to_json(FLOAT, [self.uniform(-1e3, 1e3)])[0]
        return self.getrandbits(self.choice((6, 14, 31, 63))) * self.choice((1, 1, -1))

    def edge_value(self, dtype: str) -> Any:
        if dtype == BYTES:
            return self.choice((b"", b"\0", self.randbytes(3) + b"\0\0", bytes(130)))
        if dtype == FLOAT:
            return self.choice(self.choice(list(FLOAT_EDGES.values())))
        return self.choice(INT_EDGES)

    def default(self, dtype: str, *shape: int) -> Any:
        if shape:
            return [self.default(dtype, *shape[1:]) for _ in range(shape[0])]
        if dtype == FLOAT:
            return self.randint(-9999, 9999) / 10
        return self.value(BYTES).hex() if dtype == BYTES else self.value(INT)

    def feature(self, dtype: str, count: int) -> bytes:
        return feature(dtype, self.values(dtype, count))

    def unknown_field(self, wire_name: str) -> bytes:
        field, wire_type = self.randint(4, 300), WIRE_TYPES[wire_name]
        bodies = {
            "varint": varint(self.getrandbits(28)),
            "fixed64": self.randbytes(8),
            "delimited": varint(5) + self.randbytes(5),
            "group": tag(1, 0) + varint(self.getrandbits(7)) + tag(field, 4),
            "fixed32": self.randbytes(4),
        }
        return tag(field, wire_type) + bodies[wire_name]

    def count(self, item: Json, *, step: bool) -> int:
        """Pick a number of values that satisfies a spec entry."""
        if item["type"] == "varlen":
            return self.randint(0, 4)
        repeats = 1 if step or item["type"] == "fixed" else self.randint(0, 3)
        return repeats * int(math.prod(item["shape"]))

    def ordinary_record(self, spec: Spec, sequence_spec: Spec | None) -> bytes:
        def draw(item: Json, *, step: bool) -> bytes:
            return self.feature(item["dtype"], self.count(item, step=step))

        record = features(*(entry(k, draw(v, step=False)) for k, v in spec.items()))
        lists = [
            entry(k, steps(*(draw(v, step=True) for _ in range(self.randint(1, 3)))))
            for k, v in (sequence_spec or {}).items()
        ]
        return record + feature_lists(*lists) if lists else record

    def case(self, name: str, record: bytes, spec: Spec, sequence_spec: Spec | None = None) -> ParseCase:
        """Place a record somewhere in a batch of ordinary ones."""
        neighbours = range(self.randint(1, 2))
        batch = [self.ordinary_record(spec, sequence_spec) for _ in neighbours]
        batch.insert(self.randint(0, len(batch)), record)
        return ParseCase(name, batch, spec, sequence_spec)
