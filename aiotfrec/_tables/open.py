"""From the arguments of `arrow.read` to its reader.

Where each row is a record with features, the table has the columns and nulls of `TableDecoder`. The rows of
`flat_map`, `pack` or a source's own decoder are converted from the batches that `stream` gives.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from .._dataset.sample import infer_schema, inferred_decoder, record_bytes
from .._features import FeatureMap
from .._format.decode.decoder import Decoder
from .._format.decode.infer import TableInference
from .._io.context import IOContext, start_job
from .._options import MIB
from .._order.row_state import LONE_SOURCE
from .._pipeline.lone_source import has_own_decoder
from .._pipeline.recipe import Recipe, make_recipe
from .._rows.padding import FILE, SOURCE
from .._spec.files import FileSpec
from .._spec.options import StreamOptions
from .._spec.sources import Input, Mix, Source
from .._spec.start import RowSettings
from .._storage.files import File
from .._stream import Stream
from .arrays import record_batch
from .decode import TableDecoder, batch_rows
from .reader import TableReader
from .row_decoder import TableRowDecoder, added_columns, hiding_table

_BATCH_BYTES = 4 * MIB  # of records, which makes a batch one decode task
_UNSIZED_BATCH_ROWS = 256  # where the records do not tell the size of a row, or a batch is filled up


class _Inspected(NamedTuple):
    decoder: TableDecoder
    batch_size: int


@dataclass
class TableRequest:
    """The arguments of `arrow.read`."""

    files: Input
    features: FeatureMap | None
    sequence_features: FeatureMap | None
    text: tuple[str, ...]
    options: StreamOptions

    def __post_init__(self) -> None:
        settings = self._recipe(self.files, self.options).settings
        files = self.files
        if isinstance(files, Mix):
            self._sources = dict(files.sources)
        else:  # An iterator of names can be read only once.
            source = files if isinstance(files, Source) else Source(settings.spec.patterns)
            self._sources = {LONE_SOURCE: source}
        self._active = {name: source for name, source in self._sources.items() if source.weight}
        self._specs = {LONE_SOURCE: settings.spec}
        self._filters, self._makes_rows = False, bool(settings.pack)
        if isinstance(settings, RowSettings):
            self._specs = {name: source.settings.spec for name, source in settings.sources.items()}
            self._filters = any(settings.sources[name].filter for name in self._active)
            self._makes_rows |= any(settings.sources[name].flat_map for name in self._active)
        self._added = added_columns(settings.origin, isinstance(files, Mix), settings.pad_remainder)
        self._is_plain = not (self._added or isinstance(settings, RowSettings))

    def open(self) -> TableReader:
        if self._makes_rows or any(map(has_own_decoder, self._active.values())):
            return self._open_converted()
        found = {
            name: start_job(
                self._specs[name], partial(self._inspect, source, self._specs[name]), source._list_files
            ).result()
            for name, source in self._active.items()
        }
        rows = min(each.batch_size for each in found.values())
        if self.options.get("pad_remainder"):
            rows = min(rows, _UNSIZED_BATCH_ROWS)
        options: StreamOptions = {"batch_size": rows, **self.options}
        options["filter"] = hiding_table(options.get("filter"))
        sources = {name: replace(s, filter=hiding_table(s.filter)) for name, s in self._sources.items()}
        recipe = self._recipe(self._as_input(sources), options)
        # An empty source has no columns to infer.
        decoder = max((each.decoder for each in found.values()), key=lambda each: bool(each.fields))
        if isinstance(decoder, TableRowDecoder):
            schema, options["transform"] = decoder.schema_with(self._added), decoder.record_batch
        else:
            schema = decoder.schema()
        if isinstance(recipe.settings, RowSettings):
            specs = recipe.settings.sources
            specs = specs | {name: replace(specs[name], decoder=found[name].decoder) for name in found}
            recipe = recipe._replace(settings=RowSettings(specs, options))
        return TableReader(schema, Stream._from_recipe(recipe._replace(decoder=decoder), options))

    def _open_converted(self) -> TableReader:
        """Wait for the first batch, which has the schema."""
        decoder = next(iter(self._active.values()))._decoder(self.features, self.sequence_features)
        rows = _UNSIZED_BATCH_ROWS if self._makes_rows else 32  # A record may be a whole video.
        options: StreamOptions = {"batch_size": rows, **self.options}
        options["transform"] = partial(record_batch, text=self.text)
        stream = Stream._from_recipe(self._recipe(self._as_input(self._sources), options), options)
        try:
            first = next(stream, None)
        except BaseException:
            stream.close()
            raise
        if first is not None:
            return TableReader(first.schema, stream, first)
        if self._makes_rows or not decoder:
            return TableReader(pa.schema([]), stream)
        text = (*self.text, *(name for name in (FILE, SOURCE) if name in self._added))
        return TableReader(record_batch(decoder.blank() | self._added, text).schema, stream)

    async def _inspect(self, source: Source, spec: FileSpec, io: IOContext, files: list[File]) -> _Inspected:
        """Return a source's decoder, which is inferred if need be, and its batch size."""
        streamed: Decoder | None = source._decoder(self.features, self.sequence_features)
        features, sequence_features = source._features(self.features, self.sequence_features)
        if inferred := streamed is None:
            features = await infer_schema(io, files, spec.skip, streaming=True, rules=TableInference)
            streamed = await inferred_decoder(io, files, spec.skip) if self._filters else None
        arguments = features, sequence_features, self.text, inferred
        decoder = (
            TableDecoder(*arguments)
            if self._is_plain
            else TableRowDecoder(*arguments, streamed if self._filters else None)
        )
        if "batch_size" in self.options:
            return _Inspected(decoder, self.options["batch_size"])
        size = await record_bytes(io, files, spec.skip)
        return _Inspected(decoder, batch_rows(_BATCH_BYTES, size, decoder))

    def _as_input(self, sources: dict[str, Source]) -> Input:
        return Mix(sources) if isinstance(self.files, Mix) else sources[LONE_SOURCE]

    def _recipe(self, files: Input, options: StreamOptions) -> Recipe:
        return make_recipe(files, self.features, self.sequence_features, options)
