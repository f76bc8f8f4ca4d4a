"""The protobuf messages of Examples and tensors."""

from typing import Any

from .._messages import build_messages

_MESSAGES = {
    "BytesList": ["repeated bytes value 1"],
    "FloatList": ["repeated float value 1"],
    "Int64List": ["repeated int64 value 1"],
    "Feature": [
        "oneof BytesList bytes_list 1",
        "oneof FloatList float_list 2",
        "oneof Int64List int64_list 3",
    ],
    "Features": ["map Feature feature 1"],
    "FeatureList": ["repeated Feature feature 1"],
    "FeatureLists": ["map FeatureList feature_list 1"],
    "Example": ["Features features 1"],
    "SequenceExample": ["Features context 1", "FeatureLists feature_lists 2"],
    # Either kind of example with its keys and values left unparsed.
    "Envelope": ["repeated bytes features 1", "repeated bytes feature_lists 2"],
    "EnvelopeMap": ["repeated EnvelopeEntry entries 1"],
    "EnvelopeEntry": ["bytes key 1", "repeated bytes value 2"],
    # The parts of TensorProto that numpy's types need.
    "Dimension": ["int64 size 1"],
    "TensorShape": ["repeated Dimension dim 2"],
    "Tensor": [
        "int32 dtype 1",
        "TensorShape tensor_shape 2",
        "bytes tensor_content 4",
        "repeated float float_val 5",
        "repeated double double_val 6",
        "repeated int32 int_val 7",
        "repeated bytes string_val 8",
        "repeated float scomplex_val 9",
        "repeated int64 int64_val 10",
        "repeated bool bool_val 11",
        "repeated double dcomplex_val 12",
        "repeated int32 half_val 13",
        "repeated uint32 uint32_val 16",
        "repeated uint64 uint64_val 17",
    ],
}
_CLASSES = build_messages(_MESSAGES)


def _message(name: str) -> Any:
    message = _CLASSES[name]
    message.__module__ = __name__  # So that pickle finds the class.
    return message


BytesList = _message("BytesList")
FloatList = _message("FloatList")
Int64List = _message("Int64List")
Feature = _message("Feature")
Features = _message("Features")
FeatureList = _message("FeatureList")
FeatureLists = _message("FeatureLists")
Example = _message("Example")
SequenceExample = _message("SequenceExample")
Envelope = _message("Envelope")
EnvelopeMap = _message("EnvelopeMap")
Tensor = _message("Tensor")

# The same on the wire, but with each float as its bits: a NaN would lose them on its way through Python.
_EXACT = build_messages(_MESSAGES | {"FloatList": ["repeated fixed32 value 1"]})
ExactExample, ExactSequenceExample = _EXACT["Example"], _EXACT["SequenceExample"]
