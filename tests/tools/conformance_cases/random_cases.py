"""Parse cases with random specs, and records in any of the encodings that parsers agree on."""

from collections.abc import Callable, Sequence

from sampler import WIRE_TYPES, Sampler
from specs import Json, ParseCase, Spec, fixed, fixed_sequence, varlen
from wire import BYTES, DTYPES, delimited, entry, kind, packed, steps, unpacked


def random_item(rng: Sampler, types: Sequence[str], *, step: bool) -> Json:
    dtype, choice = rng.choice(DTYPES), rng.choice(types)
    shape = rng.choice(([], [], [1], [3], [2, 2], [2, 1, 3]))
    if choice == "varlen":
        return varlen(dtype)
    if step:
        return fixed_sequence(dtype, *shape, allow_missing=rng.random() < 0.5)
    item = (fixed if choice == "fixed" else fixed_sequence)(dtype, *shape)
    if rng.random() < 0.5:
        item["default"] = rng.default(dtype, *(shape if choice == "fixed" else ()))
    return item


def random_record(rng: Sampler, spec: Spec, sequence_spec: Spec | None) -> bytes:
    def pad() -> int:
        return rng.choice((0, 0, 0, 0, 1, 2))

    def draw(item: Json, *, step: bool) -> bytes:
        dtype, count = item["dtype"], rng.count(item, step=step)
        if rng.random() < 0.01:
            dtype, count = rng.choice(DTYPES), count + 1
        sources = rng.choices((rng.value, rng.edge_value), (4, 1), k=count)
        values = [source(dtype) for source in sources]
        return kind(dtype, rng.choice((packed, unpacked))(dtype, values, pad()), pad())

    def encode_map(field: int, items: Spec, value: Callable[[Json], bytes]) -> bytes:
        entries = [(rng.key(), varlen(BYTES)) for _ in range(rng.randint(0, 2))]
        for key, item in items.items():
            optional = "default" in item or item.get("allow_missing", "shape" not in item)
            copies = rng.choices((0, 1, 2), (25 if optional else 1, 90, 10))[0]
            entries += [(key, item)] * copies
        rng.shuffle(entries)
        encoded = [entry(key, value(item), pad()) for key, item in entries]
        cut = rng.randint(0, len(encoded))
        parts = (encoded[:cut], encoded[cut:]) if rng.random() < 0.2 else (encoded,)
        return b"".join(delimited(field, b"".join(part), pad()) for part in parts)

    def draw_steps(item: Json) -> bytes:
        return steps(*(draw(item, step=True) for _ in range(rng.randint(0, 3))))

    fields = [encode_map(1, spec, lambda item: draw(item, step=False))]
    if sequence_spec is not None:
        fields.append(encode_map(2, sequence_spec, draw_steps))
    if rng.random() < 0.2:
        wire_name = rng.choice([name for name in WIRE_TYPES if name != "group"])
        fields.append(rng.unknown_field(wire_name))
    return b"".join(rng.sample(fields, len(fields)))


def random_case(rng: Sampler, index: int) -> ParseCase:
    def schema(size: int, *types: str, step: bool = False) -> Spec:
        return {rng.key(): random_item(rng, types, step=step) for _ in range(size)}

    sequence_spec = None
    if index % 3:
        spec = schema(rng.randint(1, 5), "fixed", "fixed", "varlen", "fixed_sequence")
    else:
        spec = schema(rng.randint(0, 2), "fixed", "varlen")
        sequence_spec = schema(rng.randint(1, 3), "fixed_sequence", "varlen", step=True)
    batch = [random_record(rng, spec, sequence_spec) for _ in range(rng.randint(1, 5))]
    return ParseCase(f"random_{index:03}", batch, spec, sequence_spec)
