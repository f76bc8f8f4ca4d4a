"""A `transformers.Trainer` that takes a `TFRecordLoader` wherever it takes a data set."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ._errors import missing_extra
from ._ragged import Ragged

try:
    import torch
    from accelerate.utils import find_batch_size, recursively_apply
    from transformers import Trainer
    from transformers.trainer_utils import get_last_checkpoint, has_length
except ImportError as error:
    raise missing_extra("aiotfrec.transformers", "Transformers and Accelerate", "transformers") from error

from ._rows.padding import POSITIONS, SEGMENT_IDS
from ._torch.ranks import gather_states
from .torch import TFRecordLoader

__all__ = ["TFRecordTrainer"]

_STATE_FILE = "tfrecord_loader.json"
_IGNORED = -100  # a label that the loss leaves out


class TFRecordTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` whose checkpoints hold the loader's position, and whose evaluation leaves padding out.

    A batch's columns, but for `_mask`, are the model's arguments. Packed `input_ids` come with
    `position_ids` and `labels` that keep their segments apart. Other data sets work as in `Trainer`.
    """

    _evaluated: TFRecordLoader | None = None
    _evaluated_rows = 0  # of all ranks
    _resumes_from: str | None = None

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train as `Trainer` does. A resume goes on at the next batch, without reading those before it."""
        if resume_from_checkpoint is True:
            self._resumes_from = get_last_checkpoint(self.args.output_dir)
        else:
            self._resumes_from = resume_from_checkpoint or None
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader = self.train_dataset
        if not isinstance(loader, TFRecordLoader):
            return super().get_train_dataloader()
        self._tell_ranks(loader)
        self._states: dict[int, Any] = {}  # the loader's, before the latest steps
        if not has_length(loader) and loader._spec.epochs is not None:
            raise ValueError(
                "the Trainer finds the epoch of a step from len(), which this loader lacks; "
                "give the loader epochs=None, and the Trainer max_steps"
            )
        if self._resumes_from is not None and not self.args.ignore_data_skip:
            loader.load_state_dict(self._read_states(Path(self._resumes_from, _STATE_FILE)))
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, TFRecordLoader):
            return dataloader  # Its state has already put it past those batches.
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        loader, step = self.train_dataset, self.state.global_step
        if not isinstance(loader, TFRecordLoader):
            return super().get_batch_samples(epoch_iterator, *args, **kwargs)
        self._states = {step - 1: self._states.get(step - 1), step: loader._own_state()}

        def checked(batch: Any) -> Any:
            if "_mask" in batch:
                raise ValueError("the model would learn from padding; use pad_remainder only for evaluation")
            return self._for_model(batch, loader)

        return super().get_batch_samples(map(checked, epoch_iterator), *args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the model and, in a checkpoint, the positions of all ranks."""
        super().save_model(output_dir, *args, **kwargs)
        # Not in `on_save`: older checkpoints are deleted by then, so a kill would leave none whole.
        loader, step, folder = self.train_dataset, self.state.global_step, Path(output_dir or "")
        if not (
            self.is_in_train and isinstance(loader, TFRecordLoader) and folder.name == f"checkpoint-{step}"
        ):
            return
        # On SIGTERM it may come in the middle of a step, and on each rank at another point.
        states, spec = (
            self._states | {max(self._states, default=step - 1) + 1: loader._own_state()},
            loader._for_this_rank(),
        )
        ranks = [states] if spec.ranks_share_state else gather_states(states, spec.shard, None)
        if self.args.should_save:
            saved = {"epoch_layout": self._epoch_layout(), "states": [rank[step] for rank in ranks]}
            (folder / _STATE_FILE).write_text(json.dumps(saved))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        loader = self.eval_dataset[given] if isinstance(given, str) else given
        return loader if isinstance(loader, TFRecordLoader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, TFRecordLoader):
            return test_dataset
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, TFRecordLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        if self.args.batch_eval_metrics:
            raise ValueError(
                "batch_eval_metrics learns of the last batch only from a DataLoader; "
                "to save memory, use preprocess_logits_for_metrics or eval_accumulation_steps"
            )
        self._tell_ranks(dataloader)
        # Ranks that share a model have the same rows, which count on the first of them.
        shard, place = dataloader._for_this_rank().shard, self.args.process_index
        places = self.accelerator.gather(
            torch.tensor([shard.rank if shard else place], device=self.args.device)
        )
        self._is_first_of_model = not (places[:place] == places[place]).any()
        self._evaluated, self._evaluated_rows = dataloader, 0
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
            return output._replace(num_samples=self._evaluated_rows)
        finally:
            self._evaluated = None

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the model on a batch's real rows, and have the Trainer gather only their results."""
        if self._evaluated:
            inputs = self._for_model(inputs, self._evaluated)
            mask = inputs.pop("_mask", None)
            if mask is None and self._evaluated._spec.pad_remainder:
                raise ValueError("the loader's transform must keep `_mask`, or padding would count as rows")
            rows = find_batch_size(inputs) if mask is None else int(mask.sum())
            counts = self.accelerator.gather(
                torch.tensor([rows * self._is_first_of_model], device=self.args.device)
            )
            self._evaluated_rows += int(counts.sum())
            self.gather_function = partial(_gather_rows, self.accelerator.gather, counts)
            if mask is not None and rows < len(mask):
                # Padding comes last. A rank with no row still runs the model, where others may wait for it.
                inputs = recursively_apply(
                    lambda column: column[: max(rows, 1)], inputs, test_type=_is_column
                )
        return super().prediction_step(model, inputs, *args, **kwargs)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self._evaluated:
            num_items_in_batch = None  # Each rank's loss is weighted by its rows, so it must be its own mean.
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def _tell_ranks(self, loader: TFRecordLoader) -> None:
        if self.get_sp_size() > 1:
            raise ValueError(
                "DeepSpeed's sequence parallelism needs a DataLoader, so it takes no TFRecordLoader"
            )
        loader._model_ranks = self.get_tp_size() * self.get_cp_size()

    def _for_model(self, batch: Any, loader: TFRecordLoader) -> Any:
        """Transformers finds a packed row's segments in `position_ids`, if there is no mask and no cache."""
        batch, pack = dict(batch), loader._spec.pack
        if not pack or "input_ids" not in batch:
            return batch
        if getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            raise ValueError(
                "an encoder-decoder model cannot keep packed segments apart; use bucket, not pack"
            )
        stems = [name.removesuffix(SEGMENT_IDS) for name in batch if name.endswith(SEGMENT_IDS)]
        if (
            not (stem := "input_ids" if "input_ids" in stems else next(iter(stems), ""))
            or stem + POSITIONS not in batch
        ):
            pads = pack.pad if isinstance(pack.pad, Mapping) else {}
            if batch.keys() & {"position_ids", "attention_mask"} or pads.get("labels") == _IGNORED:
                return batch  # The caller has seen to it.
            raise ValueError(f"the loader's transform must keep the columns *{SEGMENT_IDS} and *{POSITIONS}")
        parameters = inspect.signature(self.accelerator.unwrap_model(self.model).forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        positions = batch[stem + POSITIONS].long()  # They are 0 in padding too.
        labels = batch.get("labels", batch["input_ids"]).long().masked_fill(positions == 0, _IGNORED)
        added = {"position_ids": positions, "labels": labels} | (
            {"use_cache": False} if self.args.use_cache else {}
        )
        if batch.get("attention_mask", positions).ndim == 2 and (takes_any or "position_ids" in parameters):
            batch.pop("attention_mask", None)
        kept = {
            name: batch[name]
            for name in batch
            if name in parameters or not name.endswith((SEGMENT_IDS, POSITIONS))
        }
        return kept | {name: value for name, value in added.items() if takes_any or name in parameters}

    def _epoch_layout(self) -> dict[str, int]:
        """Return the figures from which the Trainer finds the epoch and the batch of a step."""
        if not has_length(self.train_dataset):
            return {}  # An endless loader is one epoch.
        return {
            "len(loader)": len(self.train_dataset),
            "gradient_accumulation_steps": self.args.gradient_accumulation_steps,
        }

    def _read_states(self, path: Path) -> Any:
        cure = "ignore_data_skip=True resumes at the start of an epoch instead"
        if not path.exists():
            raise ValueError(f"{path} is missing, so the position in the data is unknown; {cure}")
        saved = json.loads(path.read_text())
        if saved["epoch_layout"] != self._epoch_layout():
            raise ValueError(
                f"{path} is for {saved['epoch_layout']}, not {self._epoch_layout()}, "
                f"so the Trainer would lose or repeat batches; {cure}"
            )
        return saved["states"]


def _is_column(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | Ragged)


def _gather_rows(gather: Callable[[Any], Any], counts: Any, results: Any) -> Any:
    """Gather the first `counts[rank]` rows of each rank's tensors."""
    places = torch.arange(max(int(counts.max()), 1), device=counts.device)
    real = (places < counts[:, None]).flatten()

    def gather_one(tensor: Any) -> Any:
        # All ranks must send one shape, so rows repeat. That also gives each row a copy of its batch's loss.
        rows = torch.atleast_1d(tensor)
        return gather(rows[places % len(rows)])[real]

    return recursively_apply(gather_one, results)
