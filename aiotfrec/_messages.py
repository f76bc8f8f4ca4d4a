"""Builds protobuf messages at run time, in a pool of their own.

TensorFlow registers the same names in the default pool, where two definitions would clash.
"""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def build_messages(
    messages: Mapping[str, list[str]],
    enums: Mapping[str, Mapping[str, int]] | None = None,
    syntax: str = "proto3",
) -> dict[str, Any]:
    """Return a class for each message, whose fields are given as "[repeated|map|oneof] type name number"."""
    file = descriptor_pb2.FileDescriptorProto(name="aiotfrec.proto", package="tensorflow", syntax=syntax)
    for name, numbers in (enums or {}).items():
        enum = file.enum_type.add(name=name)
        for value, number in numbers.items():
            enum.value.add(name=value, number=number)
    for name, declarations in messages.items():
        message = file.message_type.add(name=name)
        for declaration in declarations:
            _add_field(message, declaration, enums or {})
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"tensorflow.{name}"))
        for name in messages
    }


def _add_field(message: descriptor_pb2.DescriptorProto, declaration: str, enums: Mapping[str, Any]) -> None:
    *label, kind, name, number = declaration.split()
    if label == ["map"]:
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        _add_field(entry, "string key 1", enums)
        _add_field(entry, f"{kind} value 2", enums)
        label, kind = ["repeated"], f"{message.name}.{entry.name}"
    field = message.field.add(name=name, number=int(number))
    field.label = _Field.LABEL_REPEATED if label == ["repeated"] else _Field.LABEL_OPTIONAL
    if kind.islower():
        field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    else:
        field.type = _Field.TYPE_ENUM if kind in enums else _Field.TYPE_MESSAGE
        field.type_name = f".tensorflow.{kind}"
    if label == ["oneof"]:
        if not message.oneof_decl:
            message.oneof_decl.add(name="kind")
        field.oneof_index = 0
