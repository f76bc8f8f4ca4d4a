"""Finding the trainer that is calling, without importing its framework."""

import inspect
import sys
import traceback
from typing import Any

_LIGHTNING = "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"


def callers(*modules: str) -> list[Any]:
    """Return the frames of these modules. Trainers wrap a loader without telling it."""
    frames = traceback.walk_stack(inspect.currentframe())
    return [frame for frame, _ in frames if frame.f_globals.get("__name__") in modules]


def lightning_trainer(method: str | None = None) -> Any:
    frames = (frame for frame in callers(*_LIGHTNING) if method in (None, frame.f_code.co_name))
    return next((frame.f_locals["self"] for frame in frames if "self" in frame.f_locals), None)


def state_left_by(trainer: Any, loader: Any) -> Any:
    """Return a loader's state in the checkpoint that Lightning resumes. At an epoch's end, it loads none."""
    if not (trainer.ckpt_path and trainer.training):
        return None
    package = callers(*_LIGHTNING)[0].f_globals["__name__"].removesuffix(".trainer.trainer")
    loaders = sys.modules[f"{package}.utilities"].CombinedLoader(trainer.train_dataloader).flattened
    if loader not in (stateful := [each for each in loaders if hasattr(each, "state_dict")]):
        return None
    saved = trainer.strategy.load_checkpoint(trainer.ckpt_path, weights_only=False)  # It has done so before.
    states = saved["loops"]["fit_loop"]["state_dict"].get("combined_loader")
    return states[stateful.index(loader)] if states and saved["global_step"] == trainer.global_step else None
