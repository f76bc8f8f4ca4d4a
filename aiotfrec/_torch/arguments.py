"""The arguments of a data set, from which each pass makes a stream for its own rank and epoch."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

from .._dataset.index import count_records
from .._features import FeatureMap
from .._io.context import start_job
from .._pipeline.recipe import Recipe, make_recipe
from .._spec.options import StreamOptions
from .._spec.sources import Mix, Source
from .._spec.start import RowSettings
from .._spec.stream_spec import Settings
from .._stream import Stream


@dataclass(frozen=True)
class Arguments:
    """The arguments of `stream`, but for the state. They pickle if the caller's functions do."""

    files: Source | Mix
    features: FeatureMap | None
    sequence_features: FeatureMap | None
    options: StreamOptions

    def replace(self, **changes: Unpack[StreamOptions]) -> "Arguments":
        return replace(self, options={**self.options, **changes})

    def settings(self) -> Settings | RowSettings:
        """Return the checked options, only to be read: a stream needs a whole recipe."""
        return self._recipe().settings

    def stream(self, state: dict[str, Any], **stages: Any) -> Stream:
        """Return a stream that goes on from `state`, with some of its `Stages` replaced."""
        recipe = self._recipe()
        recipe = recipe._replace(stages=replace(recipe.stages, **stages))
        return Stream._from_recipe(recipe, {**self.options, "state": state})

    def count_records(self) -> int:
        """Return the records in the files of a stream that is no row stream. It needs their index."""
        recipe = self._recipe()
        spec = recipe.settings.spec
        return start_job(spec, partial(count_records, skip=spec.skip), recipe.stages.list_files).result()

    def _recipe(self) -> Recipe:
        """A recipe is never kept, since its weak references to the functions do not pickle."""
        return make_recipe(self.files, self.features, self.sequence_features, self.options)
