"""Parse cases that each show one unusual encoding or spec."""

import json
import struct
from collections.abc import Iterator

from sampler import FLOAT_EDGES, INT_EDGES, WIRE_TYPES, Sampler
from specs import Json, ParseCase, fixed, fixed_sequence, varlen
from wire import (
    BYTES,
    DTYPES,
    FLOAT,
    INT,
    Values,
    delimited,
    entry,
    feature,
    feature_lists,
    features,
    kind,
    packed,
    steps,
    tag,
    unpacked,
    varint,
)


def odd_features(rng: Sampler) -> Iterator[tuple[str, str, bytes]]:
    """Yield (name, dtype, Feature body) for unusual encodings of one feature."""
    for dtype in (FLOAT, INT):
        a, b = rng.values(dtype, 2), rng.values(dtype, 3)
        for name, body in {
            "unpacked": unpacked(dtype, a + b),
            "packed_then_unpacked": packed(dtype, a) + unpacked(dtype, b),
            "unpacked_then_packed": unpacked(dtype, a) + packed(dtype, b),
            "packed_chunks": packed(dtype, a) + packed(dtype, b),
        }.items():
            yield f"{dtype}_{name}", dtype, kind(dtype, body)
    yield "no_kind", INT, b""
    yield "empty_list", INT, kind(INT, b"")
    yield "empty_packed_chunk", INT, kind(INT, delimited(1, b""))
    yield "wrong_dtype", INT, rng.feature(FLOAT, 2)
    yield "empty_list_of_wrong_dtype", INT, kind(BYTES, b"")
    yield "oneof_same_kind_twice", INT, rng.feature(INT, 2) + rng.feature(INT, 1)
    two_kinds = rng.feature(INT, 2) + rng.feature(BYTES, 1)
    yield "oneof_two_kinds_ask_first", INT, two_kinds
    yield "oneof_two_kinds_ask_last", BYTES, two_kinds


def list_cases(rng: Sampler) -> Iterator[ParseCase]:
    def case(name: str, body: bytes, item: Json) -> ParseCase:
        key = rng.key()
        entries = [entry(key, body), entry(rng.key(), rng.feature(BYTES, 1))]
        return rng.case(name, features(*rng.sample(entries, 2)), {key: item})

    for name, dtype, body in odd_features(rng):
        yield case(name, body, varlen(dtype))
    for dtype in (FLOAT, INT):
        yield case(f"{dtype}_packed", rng.feature(dtype, 5), fixed(dtype, 5))
    chunks = kind(FLOAT, b"".join(packed(FLOAT, rng.values(FLOAT, 2)) for _ in "ab"))
    yield case("packed_chunks_fixed", chunks, fixed(FLOAT, 4))
    chunks = kind(INT, delimited(1, b"") + packed(INT, rng.values(INT, 2)))
    yield case("empty_chunk_then_values", chunks, varlen(INT))

    special: dict[str, tuple[str, Values]] = {
        **{f"float32_{name}": (FLOAT, bits) for name, bits in FLOAT_EDGES.items()},
        "float32_signalling_nans": (FLOAT, (0x7F800001, 0xFFA00000)),
        "int64_extremes": (INT, INT_EDGES),
        "int64_ten_byte_negative": (INT, (-1, -rng.randint(2, 999))),
        "bytes_with_nuls": (BYTES, (b"\0a\0b", b"\0", rng.value(BYTES) + b"\0\0")),
        "bytes_empty_values": (BYTES, (b"", b"", rng.value(BYTES))),
        "bytes_long": (BYTES, (rng.randbytes(rng.randint(16384, 16500)),)),
    }
    for name, (dtype, values) in special.items():
        body = feature(dtype, rng.sample(values, len(values)))
        yield case(name, body, fixed(dtype, len(values)))

    ints = packed(INT, rng.values(INT, 2))
    for name, body in {
        "padded_values": kind(INT, packed(INT, rng.values(INT, 3), pad=2)),
        "padded_values_to_ten_bytes": kind(INT, unpacked(INT, [0, 1, 300], pad=9)),
        "padded_list_length": kind(INT, ints, pad=3),
        "padded_list_length_to_ten_bytes": kind(INT, ints, pad=9),
        "padded_kind_tag": tag(3, 2, pad=1) + varint(len(ints)) + ints,
        "padded_value_tag": kind(INT, tag(1, 0, pad=1) + varint(rng.value(INT))),
        "varint_overflows_64_bits": kind(INT, tag(1, 0) + b"\xff" * 9 + b"\x7f"),
        "varint_of_eleven_bytes": kind(INT, tag(1, 0) + b"\x80" * 10 + b"\x01"),
        "packed_varint_cut_short": kind(INT, delimited(1, b"\x01\x80")),
        "list_length_overruns_feature": tag(3, 2) + varint(len(ints) + 4) + ints,
        "int64_value_as_fixed64": kind(INT, tag(1, 1) + rng.randbytes(8)),
    }.items():
        yield case(name, body, varlen(INT))
    ragged_tail = delimited(1, struct.pack("<I", rng.value(FLOAT)) + b"\x01\x02")
    yield case("float32_packed_six_bytes", kind(FLOAT, ragged_tail), varlen(FLOAT))
    cut_value = kind(BYTES, delimited(1, rng.randbytes(8))[:-3])
    yield case("bytes_value_cut_short", cut_value, varlen(BYTES))


def spec_cases(rng: Sampler) -> Iterator[ParseCase]:
    def case(name: str, body: bytes | None, item: Json) -> ParseCase:
        key = rng.key()
        stored = entry(rng.key(), b"") if body is None else entry(key, body)
        return rng.case(name, features(stored), {key: item})

    for name, body in {
        "missing": None,
        "no_kind": b"",
        "empty": kind(INT, b""),
    }.items():
        yield case(f"{name}_required", body, fixed(INT))
        yield case(f"{name}_with_default", body, fixed(INT, default=rng.default(INT)))
        yield case(f"{name}_fixed_sequence", body, fixed_sequence(INT, 2))
    yield case("missing_varlen", None, varlen(BYTES))
    yield case("shape_scalar", rng.feature(BYTES, 1), fixed(BYTES))
    yield case("shape_1", rng.feature(BYTES, 1), fixed(BYTES, 1))
    yield case("shape_2_3", rng.feature(FLOAT, 6), fixed(FLOAT, 2, 3))
    yield case("shape_0", kind(INT, b""), fixed(INT, 0))
    yield case("shape_0_given_values", rng.feature(INT, 1), fixed(INT, 0))
    yield case("too_few_values", rng.feature(FLOAT, 2), fixed(FLOAT, 3))
    yield case("too_many_values", rng.feature(BYTES, 2), fixed(BYTES))
    yield case("wrong_dtype_despite_default", kind(FLOAT, b""), fixed(INT, default=1))
    for name, (dtype, shape, default_shape) in {
        "float32_scalar": (FLOAT, [], []),
        "shaped": (BYTES, [2, 3], [2, 3]),
        "flat_for_shape_2_3": (INT, [2, 3], [6]),
        "scalar_for_shape_1": (INT, [1], []),
        "scalar_for_shape_2_3": (INT, [2, 3], []),
        "list_for_scalar": (INT, [], [1]),
    }.items():
        item = fixed(dtype, *shape, default=rng.default(dtype, *default_shape))
        yield case(f"default_{name}", None, item)
    yield case("default_trailing_nul", None, fixed(BYTES, default="610000"))
    unused = fixed(INT, 2, default=rng.default(INT))
    yield case("default_wrong_size_unused", rng.feature(INT, 2), unused)
    for dtype in DTYPES:
        item = fixed_sequence(dtype, 2, default=rng.default(dtype))
        yield case(f"fixed_sequence_pads_{dtype}", rng.feature(dtype, 8), item)
    for name, item in {
        "partial_step": fixed_sequence(INT, 3),
        "shaped_default": fixed_sequence(INT, 2, default=rng.default(INT, 2)),
        "without_allow_missing": fixed_sequence(INT, allow_missing=False),
    }.items():
        yield case(f"fixed_sequence_{name}", rng.feature(INT, 4), item)
    optional = {
        rng.key(): fixed(FLOAT, default=rng.default(FLOAT)),
        rng.key(): varlen(INT),
        rng.key(): fixed_sequence(BYTES),
    }
    yield ParseCase("empty_batch", [], optional)
    yield ParseCase("zero_length_records_only", [b"", b""], optional)
    yield rng.case("zero_length_record_required", b"", {rng.key(): fixed(INT)})
    yield rng.case("empty_features_message", features(), optional)


def message_cases(rng: Sampler) -> Iterator[ParseCase]:
    key, other = rng.key(), rng.key()
    old, new = rng.feature(INT, 2), rng.feature(INT, 2)
    key_field, value_field = delimited(1, key.encode()), delimited(2, new)
    first, last, sibling = entry(key, old), entry(key, new), entry(other, old)
    whole = features(last)
    for name, record in {
        "entry_value_before_key": features(delimited(1, value_field + key_field)),
        "entry_without_value": features(delimited(1, key_field)),
        "entry_empty": features(last, delimited(1, b"")),
        "entry_key_twice": features(delimited(1, delimited(1, other.encode()) + key_field + value_field)),
        "entry_value_twice": features(delimited(1, key_field + delimited(2, old) + value_field)),
        "duplicate_key": features(first, sibling, last),
        "duplicate_key_last_has_no_kind": features(first, entry(key, b"")),
        "duplicate_key_last_is_empty": features(first, entry(key, kind(INT, b""))),
        "duplicate_key_first_wrong_dtype": features(entry(key, kind(FLOAT, b"")), last),
        "concatenated_examples": features(first, sibling) + whole,
        "repeated_features_field": features(sibling) + features() + whole,
        "padded_entry_lengths": delimited(1, entry(key, new, pad=2), pad=3),
        "padded_features_tag": tag(1, 2, pad=1) + whole[1:],
        "padded_entry_tag": features(tag(1, 2, pad=1) + last[1:]),
        "features_field_as_varint": tag(1, 0) + varint(5) + whole,
        "unknown_varint_of_64_bits": tag(9, 0) + varint(-1) + whole,
        "invalid_utf8_key_not_asked": features(entry(b"\xff\xfe", old), last),
        "garbled_feature_not_asked": features(entry(rng.key(), b"\xff\xff"), last),
        "garbled_feature_overridden": features(entry(key, kind(INT, b"\xff")), last),
        "truncated_after_tag": whole[:1],
        "truncated_in_key": whole[: rng.randint(7, 10)],
        "truncated_in_value": whole[: -rng.randint(1, 2)],
        "truncated_between_entries": features(last, sibling)[: -len(sibling)],
        "truncated_unknown_field": whole + delimited(9, rng.randbytes(8))[:-2],
        "trailing_zero_byte": whole + b"\0",
        "trailing_zero_pair": whole + b"\0\0",
        "invalid_wire_type": whole + tag(4, rng.choice((6, 7))),
        "stray_end_group": whole + tag(4, 4),
        "not_a_proto": json.dumps({key: 1}).encode(),
    }.items():
        yield rng.case(name, record, {key: varlen(INT), other: varlen(INT)})
    item = fixed(INT, 2, default=rng.default(INT, 2))
    yield rng.case("duplicate_key_fixed", features(first, last), {key: item})
    for name, record in {
        "last_has_no_kind": features(first, entry(key, b"")),
        "first_wrong_dtype": features(entry(key, rng.feature(FLOAT, 2)), last),
    }.items():
        yield rng.case(f"duplicate_key_fixed_{name}", record, {key: item})
    keyless = features(delimited(1, value_field))
    yield rng.case("entry_without_key", keyless, {"": varlen(INT)})
    for name, keys in {
        "key_empty": [""],
        "key_non_ascii": [f"{key}\u00e9", f"{key}e\u0301", "\u540d\U0001f600"],
        "key_with_slashes": [f"{key}/{other}", f"/{key}//", f"{key} .:"],
        "key_near_misses": [key, key.upper(), key[:-1], f"{key}\0"],
    }.items():
        spec = {k: fixed(INT, 2) for k in keys}
        yield rng.case(name, rng.ordinary_record(spec, None), spec)


def unknown_field_cases(rng: Sampler) -> Iterator[ParseCase]:
    """Put an unknown field before or after the real content of each message."""
    example_levels = {"list": 3, "feature": 2, "entry": 1, "features": 1, "example": 0}
    sequence_levels = {
        "list": 3,
        "step": 1,
        "feature_list": 2,
        "entry": 1,
        "feature_lists": 2,
        "example": 0,
    }

    def nest(levels: dict[str, int], target: str, wire: str, side: str) -> ParseCase:
        key, body = rng.key(), packed(INT, rng.values(INT, 2))
        for level, parent_field in levels.items():
            if level == "entry":
                body = delimited(1, key.encode()) + body
            if level == target:
                extra = rng.unknown_field(wire)
                body = extra + body if side == "before" else body + extra
            body = delimited(parent_field, body) if parent_field else body
        name, spec = f"unknown_{wire}_in_{target}_{side}", {key: varlen(INT)}
        if levels is example_levels:
            return rng.case(name, body, spec)
        return rng.case(f"sequence_{name}", body, {}, spec)

    for level in example_levels:
        yield nest(example_levels, level, "varint", "before")
        yield from (nest(example_levels, level, wire, "after") for wire in WIRE_TYPES)
    for level in sequence_levels:
        yield nest(sequence_levels, level, "delimited", "after")
    yield nest(sequence_levels, "example", "group", "before")
    for dtype in (BYTES, FLOAT):
        key, body = rng.key(), unpacked(dtype, rng.values(dtype, 2))
        record = features(entry(key, kind(dtype, body + tag(2, 0) + varint(1))))
        yield rng.case(f"unknown_in_unpacked_{dtype}", record, {key: varlen(dtype)})


def sequence_cases(rng: Sampler) -> Iterator[ParseCase]:
    key, label = rng.key(), rng.key()

    def pair() -> bytes:
        return rng.feature(INT, 2)

    def one_list(*step_features: bytes) -> bytes:
        return feature_lists(entry(key, steps(*step_features)))

    def case(name: str, record: bytes, item: Json) -> ParseCase:
        return rng.case(f"sequence_{name}", record, {}, {key: item})

    def context_case(name: str, record: bytes, item: Json) -> ParseCase:
        return rng.case(f"context_{name}", record, {label: item}, {})

    required, empty = fixed_sequence(INT, 2, allow_missing=False), kind(INT, b"")
    for name, record in {
        "missing_list": feature_lists(),
        "no_steps": one_list(),
        "empty_steps": one_list(empty, pair(), empty),
        "step_without_kind": one_list(pair(), b""),
        "ragged_steps": one_list(rng.feature(INT, 1), rng.feature(INT, 3)),
        "mixed_dtypes": one_list(pair(), rng.feature(FLOAT, 2)),
    }.items():
        yield case(f"{name}_dense", record, required)
        yield case(f"{name}_varlen", record, varlen(INT))
    yield case("missing_list_allowed", b"", fixed_sequence(INT, 2))
    floats = one_list(*(rng.feature(FLOAT, 6) for _ in range(4)))
    yield case("shape_2_3", floats, fixed_sequence(FLOAT, 2, 3))
    yield case("shape_0", one_list(empty), fixed_sequence(INT, 0))
    yield case("with_default", one_list(), fixed_sequence(INT, default=7))
    key_field, value_field = delimited(1, key.encode()), delimited(2, steps(pair()))
    for name, record in {
        "duplicate_key": feature_lists(*(entry(key, steps(pair())) for _ in "ab")),
        "concatenated": one_list(pair(), pair()) + one_list(pair()),
        "value_before_key": feature_lists(delimited(1, value_field + key_field)),
        "entry_without_value": feature_lists(delimited(1, key_field)),
        "invalid_utf8_key": one_list(pair()) + feature_lists(entry(b"\xff", b"")),
        "truncated": one_list(pair(), pair())[:-1],
        "same_key_in_context": features(entry(key, pair())) + one_list(pair()),
    }.items():
        yield case(name, record, required)
    for name, dtype, body in odd_features(rng):
        if dtype == INT and name not in {"no_kind", "empty_list", "wrong_dtype"}:
            yield case(name, one_list(body), varlen(INT))

    optional = fixed(INT, 2, default=rng.default(INT, 2))
    for name, body in {"no_kind": b"", "empty": empty}.items():
        record = features(entry(label, body))
        yield context_case(f"{name}_with_default", record, optional)
        yield context_case(f"{name}_varlen", record, varlen(INT))
    yield context_case("shape_0", features(entry(label, empty)), fixed(INT, 0))
    yield context_case("missing_with_default", b"", optional)
    yield context_case("missing_required", b"", fixed(INT))
    yield context_case("wrong_length", features(entry(label, pair())), fixed(INT, 3))
    yield context_case("wrong_dtype", features(entry(label, pair())), varlen(BYTES))
    twice = features(entry(label, pair()), entry(label, pair()))
    yield context_case("duplicate_key", twice, optional)

    context, lists = features(entry(label, pair())), one_list(pair(), pair())
    specs = {label: fixed(INT, 2)}, {key: fixed_sequence(INT, 2)}
    yield rng.case("sequence_with_context", context + lists, *specs)
    yield rng.case("sequence_lists_before_context", lists + context, *specs)
    yield ParseCase("sequence_empty_batch", [], *specs)
    yield ParseCase("example_as_sequence", [context], *specs)
    spec = {label: fixed(INT, 2), key: varlen(INT)}
    yield ParseCase("sequence_as_example", [context + lists], spec)
