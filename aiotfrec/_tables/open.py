"""From the arguments of `arrow.read` to its reader.

Where each row is a record with features, the table has the columns and nulls of `TableDecoder`. The rows of
`flat_map`, `pack` or a source's own decoder are converted from the batches that `stream` gives.
"""

from dataclasses import replace
from functools import partial

import pyarrow as pa

from .._dataset_info import survey
from .._features import FeatureMap
from .._format.decode.decoder import Decoder
from .._format.decode.infer import Inference, TableInference
from .._options import MIB
from .._rows.padding import FILE, SOURCE
from .._spec.options import StreamOptions
from .._spec.source_spec import SourceSpec
from .._spec.sources import Input, Mix, PreparedSource, Source, as_source
from .._spec.stream_spec import StreamSpec
from .._stream import Stream
from .arrays import record_batch
from .decode import TableDecoder, batch_rows
from .reader import TableReader
from .row_decoder import TableRowDecoder, added_columns, hiding_table

_BATCH_BYTES = 4 * MIB  # of records, which makes a batch one decode task
_UNSIZED_BATCH_ROWS = 256  # where the records do not tell the size of a row, or a batch is filled up


def open_table(
    files: Input,
    features: FeatureMap | None,
    sequence_features: FeatureMap | None,
    text: tuple[str, ...],
    options: StreamOptions,
) -> TableReader:
    files = files if isinstance(files, Mix) else as_source(files)  # An iterator can be read only once.
    spec = StreamSpec(files, features, sequence_features, options)
    active = [source for source in spec.sources.values() if source.weight]
    added = added_columns(spec.origin, spec.is_mix, spec.pad_remainder)
    if spec.follows:
        raise ValueError("a table has an end, and a Follow need not; give the folder, or use aiotfrec.stream")
    if spec.bucket:
        raise ValueError(
            "a table has one schema, and the batches of bucket differ in shape; use aiotfrec.stream"
        )
    if any(spec.has_groups(source) or source.map for source in active):
        rows = options.get("batch_size", _UNSIZED_BATCH_ROWS)
        return _converted(spec.replace(batch_size=rows), text, pa.schema([]))
    if any(source.own_decoder for source in active):  # The batches stay small: a record may be a whole video.
        if not (first := active[0].decoder):
            return _converted(spec, text, pa.schema([]))
        names = (*text, *(name for name in (FILE, SOURCE) if name in added))
        return _converted(spec, text, record_batch(first.blank() | added, names).schema)

    filters = any(source.filter for source in active)
    decoders, sizes = {}, [_UNSIZED_BATCH_ROWS] * spec.pad_remainder
    for source in active:
        decoder, record_bytes = _decoder_of(
            source, text, filters, as_dicts=bool(added or filters or spec.is_mix)
        )
        decoders[source.name] = decoder
        sizes.append(batch_rows(_BATCH_BYTES, record_bytes, decoder))
    options = {"batch_size": min(sizes), **options, "filter": hiding_table(options.get("filter"))}
    # An empty source has no columns to infer.
    decoder = max(decoders.values(), key=lambda each: bool(each.fields))
    if isinstance(decoder, TableRowDecoder):
        schema, options["transform"] = decoder.schema_with(added), decoder.record_batch
    else:
        schema = decoder.schema()

    def for_tables(name: str, source: Source) -> Source:
        prepared = source if isinstance(source, PreparedSource) else PreparedSource(**vars(source))
        return replace(
            prepared, filter=hiding_table(source.filter), make_decoder=lambda: decoders.get(name, decoder)
        )

    if isinstance(files, Mix):
        files = Mix({name: for_tables(name, source) for name, source in files.sources.items()})
    else:
        files = for_tables(spec.source.name, files)
    return TableReader(schema, Stream(StreamSpec(files, None, None, options)))


def _converted(spec: StreamSpec, text: tuple[str, ...], empty_schema: pa.Schema) -> TableReader:
    """Wait for the first batch, which has the schema."""
    stream = Stream(spec.replace(transform=partial(record_batch, text=text)))
    try:
        first = next(stream, None)
    except BaseException:
        stream.close()
        raise
    return TableReader(empty_schema if first is None else first.schema, stream, first)


def _decoder_of(
    source: SourceSpec, text: tuple[str, ...], filters: bool, as_dicts: bool
) -> tuple[TableDecoder, int]:
    """Return a source's decoder, which is inferred if need be, and the size of its records."""
    features, streamed, inferred = source.features, source.decoder, source.decoder is None
    found = survey(source.files, *[TableInference, *[Inference] * filters] * inferred)
    if inferred:
        features = found.schemas[0]
        streamed = Decoder(found.schemas[1], inferred=True) if filters else None
    arguments = features, source.sequence_features, text, inferred
    if not as_dicts:
        return TableDecoder(*arguments), found.record_bytes
    shown = streamed if filters and isinstance(streamed, Decoder) else None
    return TableRowDecoder(*arguments, shown), found.record_bytes
