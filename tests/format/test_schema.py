"""`Schema` as features, and from TFX's text format."""

import pytest

import aiotfrec
from aiotfrec import FixedLenFeature, Schema, VarLenFeature

from support import write

ALWAYS = "presence { min_fraction: 1.0 min_count: 1 }"
TEXT = f"""# proto-message: Schema
feature {{ name: "größe" type: FLOAT {ALWAYS} shape {{ dim {{ size: 2 name: "y" }} dim {{ size: 3 }} }} }}
feature {{ name: "scalar" type: INT {ALWAYS} shape {{}} int_domain {{ min: -1 }} lifecycle_stage: BETA }}
feature {{ name: "counted" type: BYTES {ALWAYS} value_count {{ min: 1 max: 1 }} in_environment: ["A", "B"] }}
feature {{ name: "rare" type: INT presence {{ min_fraction: 0.5 }} shape {{ dim {{ size: 1 }} }} }}
feature {{ name: "filled" type: BYTES }}
feature {{ name: "old" type: INT deprecated: true }}
feature {{ name: "planned" lifecycle_stage: PLANNED }}
feature {{ name: "##SEQUENCE##" type: STRUCT struct_domain {{ feature {{ name: "steps" type: INT }} }} }}
annotation {{ extra_metadata {{ [type.googleapis.com/some.Note] {{ text: "x" }} }} }}
tensor_representation_group {{ key: "" value {{ tensor_representation {{ key: "out" value {{ dense_tensor {{
    column_name: "filled" shape {{ dim {{ size: 2 }} }} default_value {{ bytes_value: "a\\000" }}
}} }} }} }} }}
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_from_tfx(tmp_path, encoding, newline):
    (tmp_path / "schema.pbtxt").write_text(TEXT, encoding, newline=newline)
    features = {
        "größe": FixedLenFeature([2, 3], "float32"),
        "scalar": FixedLenFeature([], "int64"),
        "counted": VarLenFeature("bytes"),
        "rare": VarLenFeature("int64"),
        "filled": FixedLenFeature([2], "bytes", [b"a\0", b"a\0"]),
    }
    assert Schema.from_tfx(tmp_path / "schema.pbtxt") == Schema(features, {"steps": VarLenFeature("int64")})


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "no `feature"),
        (b"\xff\xfe", "utf-8"),
        (b'\nfeature { name: "a" type: INTEGER }', "2:.*INTEGER"),
        (b'feature { name: "a" type: INT', "Expected"),
        (b'feature { name: "a" }', "'a' needs a type"),
        (b'feature { name: "a" type: STRUCT }', "'a' needs a type"),
        (b'feature { name: "a" type: INT } feature { name: "a" type: FLOAT }', "name of its own"),
    ],
)
def test_what_is_no_tfx_schema_is_refused(tmp_path, content, problem):
    (tmp_path / "bad.pbtxt").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.pbtxt cannot be read as a TFX schema.*{problem}"):
        Schema.from_tfx(tmp_path / "bad.pbtxt")


async def test_a_schema_serves_as_features_and_supplies_the_sequence_features(tmp_path):
    record = aiotfrec.encode_sequence_example({"id": 7}, {"steps": [[1, 2]]})
    path = write(tmp_path / "data", [record])
    schema = Schema({"id": FixedLenFeature([], "int64")}, {"steps": VarLenFeature("int64")})
    batches = [
        *[batch async for batch in aiotfrec.stream(path, schema)],
        aiotfrec.parse_example([record], schema),
        aiotfrec.parse_sequence_example([record], schema),
        aiotfrec.parse_sequence_example([record], Schema(schema.features), schema.sequence_features),
    ]
    assert [(batch["id"].tolist(), batch["steps"].tolist()) for batch in batches] == [([7], [[[1, 2]]])] * 4
    assert aiotfrec.parse_single_example(record, Schema(schema.features)) == {"id": 7}
    with pytest.raises(ValueError, match="cannot be given too"):
        aiotfrec.stream(path, schema, sequence_features=schema.sequence_features)
    with pytest.raises(ValueError, match="pass the Schema as features"):
        aiotfrec.stream(path, sequence_features=schema)
