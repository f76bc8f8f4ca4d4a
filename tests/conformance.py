"""Checks one conformance case, by the rules in docs/features.md."""

import hashlib
import json

import numpy as np
import pytest

import aiotfrec
from aiotfrec import DataLossError, DecodeError, Ragged

from support import ROOT, flat, until_error

FOLDER = ROOT / "tests/data/conformance"
NO_DAMAGE_TO_US = {"gzip_trailing_zeros", "zlib_two_streams"}
WRONG_ON_PURPOSE = {"gzip_read_as_plain", "gzip_read_as_zlib", "plain_read_as_gzip", "zlib_read_as_gzip"}


def load(folder, kind):
    return json.loads((folder / f"{kind}_cases.json").read_text())


def unhex(value):
    return [unhex(item) for item in value] if isinstance(value, list) else bytes.fromhex(value)


def feature(name, item, in_list):
    if item["type"] == "varlen":
        return aiotfrec.VarLenFeature(item["dtype"])
    default = item.get("default")
    if default is not None and item["dtype"] == "bytes":
        default = unhex(default)
    if item["type"] == "fixed":
        return aiotfrec.FixedLenFeature(item["shape"], item["dtype"], default)
    key = f"{name} lengths" if in_list else None
    return aiotfrec.FixedLenSequenceFeature(item["shape"], item["dtype"], item["allow_missing"], default, key)


def described(batch, name):
    column = batch[name]
    if isinstance(column, Ragged):
        nested = isinstance(column.values, Ragged)
        result = {"row_lengths": [row.row_lengths.tolist() if nested else len(row) for row in column]}
        values = column.values.values if nested else column.values
    else:
        result, values = {"shape": list(column.shape)}, column.reshape(-1)
        if f"{name} lengths" in batch:
            result["lengths"] = batch[f"{name} lengths"].tolist()
    if values.dtype == object:
        return result | {"dtype": "bytes", "values": [value.hex() for value in values]}
    bits = values.view(np.uint32) if values.dtype == np.float32 else values
    return result | {"dtype": values.dtype.name, "values": bits.tolist()}


def outcome(case):
    """Return what we make of a case, in its own notation; None for an error."""
    records = unhex(case["records"])
    specs = [case[key] for key in ("spec", "context_spec", "sequence_spec") if key in case]
    features = [
        {name: feature(name, item, i == 1) for name, item in spec.items()} for i, spec in enumerate(specs)
    ]
    parse = aiotfrec.parse_example if case["kind"] == "example" else aiotfrec.parse_sequence_example
    try:
        batch = parse(records, *features)
    except (DecodeError, ValueError):
        return None
    return {name: described(batch, name) for spec in specs for name in spec}


def check_parsing(case):
    tensorflow, protobuf = case.get("expect"), case.get("protobuf_expect")
    if case["protobuf_agrees"]:
        allowed = [tensorflow]
    elif "_in_entry_" in case["name"] or "signalling" in case["name"]:
        allowed = [tensorflow, protobuf]
    elif protobuf is not None or case["name"] == "oneof_two_kinds_ask_first":  # It is valid protobuf.
        allowed = [protobuf]
    else:
        allowed = [tensorflow, None]
    assert outcome(case) in allowed


def digests(batches):
    return [hashlib.sha256(record).hexdigest() for record in flat(batches)]


def check_framing(folder, case, **options):
    for compression in [case["compression"]] + ["auto"] * (case["name"] not in WRONG_ON_PURPOSE):
        source = aiotfrec.records(folder / case["file"], batch_size=1, compression=compression, **options)
        if case["damage"] is None or case["name"] in NO_DAMAGE_TO_US:
            whole = case
            if case["name"] == "zlib_two_streams":  # It lists only its first stream's records.
                (whole,) = (other for other in load(folder, "framing") if other["name"] == "zlib")
            assert digests(source) == whole["intact"]
            continue
        got, error = until_error(source, DataLossError)
        assert (error.record, error.offset) == (case["damage"]["record"], case["damage"]["offset"])
        assert error.path == str(folder / case["file"])
        assert digests(got) == case["intact"][: error.record]


def check_skipping(folder, case, **options):
    source = aiotfrec.records(
        folder / case["file"], compression=case["compression"], on_corrupt="skip", **options
    )
    if case["intact"]:
        assert digests(source) == case["intact"]
        assert source.stats().skipped >= 1
    else:
        with pytest.raises(DataLossError, match="no valid record"):
            list(source)


def skippable(cases):
    return [case for case in cases if case["damage"] and case["name"] not in NO_DAMAGE_TO_US]
