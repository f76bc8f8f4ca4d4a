"""The stages that apply `on_corrupt` to records that failed to decode."""

from dataclasses import replace

from ..._errors import DecodeError
from ..._format.decode.decoder import MissedFeatureError
from ..._io.metrics import Metrics, log_skip
from ..._tasks.channel import Channel
from ..items import ColumnBatch, Decoded, EpochEnd

_TRIAL_RECORDS = 100  # If so many fail before one decodes, the features are wrong, not the data.


async def put_or_raise(item: ColumnBatch, outbox: Channel[Decoded], skip: bool) -> None:
    """Raise the first failure that is not to be skipped, after passing on the records before it."""
    earlier: dict[int, DecodeError] = {}
    for place, error in item.failures.items():
        if isinstance(error, MissedFeatureError if skip else DecodeError):
            assert item.good is not None
            await outbox.put(replace(item, places=place, good=item.good[item.good < place], failures=earlier))
            # A new one, since earlier stages still hold this, and must not hold a traceback.
            raise DecodeError(*error.args)
        earlier[place] = error
    await outbox.put(item)


async def skip_failures(
    inbox: Channel[Decoded], outbox: Channel[Decoded], metrics: Metrics, resumed: bool
) -> None:
    """Log and count the failures, unless they show that the features are wrong."""
    if not resumed:
        await _hold_until_one_decodes(inbox, outbox, metrics)
    epoch_rows, last_failure = int(not resumed), None
    async for item in inbox:
        if isinstance(item, ColumnBatch):
            _count(item, metrics)
            epoch_rows += item.rows
            last_failure = next(reversed(item.failures.values()), last_failure)
        elif item.whole and last_failure and not epoch_rows:
            raise _wrong_features(last_failure)
        else:
            epoch_rows, last_failure = 0, None
        await outbox.put(item)


async def end_epoch_before_error(inbox: Channel[Decoded], outbox: Channel[Decoded]) -> None:
    """Have the records just before an error come out as a short batch, for those who read one by one."""
    epoch = 0
    try:
        async for item in inbox:
            epoch = item.epoch
            await outbox.put(item)
    except Exception:
        await outbox.put(EpochEnd(epoch, whole=False))
        raise


async def _hold_until_one_decodes(
    inbox: Channel[Decoded], outbox: Channel[Decoded], metrics: Metrics
) -> None:
    """Hold output back from the first failure until one record decodes, to catch a wrong schema."""
    held: list[ColumnBatch] = []
    failures: list[DecodeError] = []
    async for item in inbox:
        if isinstance(item, EpochEnd):
            if failures:
                raise _wrong_features(failures[0])
            await outbox.put(item)
            continue
        first_good = 0 if item.good is None else item.good[0] if item.rows else item.places
        failures += [error for place, error in item.failures.items() if place < first_good]
        if len(failures) >= _TRIAL_RECORDS:
            raise _wrong_features(failures[0])
        _count(item, metrics)
        if item.rows:
            for ready in (*held, item):
                await outbox.put(ready)
            return
        if failures:
            held.append(replace(item, leases=()))
            item = replace(item, places=0, failures={})  # Only its leases go on.
        await outbox.put(item)


def _count(item: ColumnBatch, metrics: Metrics) -> None:
    for error in item.failures.values():
        log_skip(error)
    metrics.skipped += len(item.failures)


def _wrong_features(error: DecodeError) -> DecodeError:
    problem = (
        f'{error.problem}. No record matched the features; check them. on_corrupt="skip" does not hide this'
    )
    return DecodeError(problem, error.path, error.record, error.feature, error.offset)
