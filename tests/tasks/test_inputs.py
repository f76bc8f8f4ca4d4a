import asyncio
import itertools

import numpy as np
import pytest

from aiotfrec import Coordinator, DataLossError, FIFOQueue, OutOfRangeError, inputs

from support import baseline, example, flip, is_back_to, make_files, offset_of


async def test_names_come_once_an_epoch():
    async def names(**options):
        async with Coordinator() as coordinator:
            return [
                name
                async for name in inputs.string_input_producer(list("abcdefgh"), coordinator, 2, **options)
            ]

    assert await names(shuffle=False) == list("abcdefgh") * 2
    shuffled = await names(seed=1)
    assert shuffled == await names(seed=1)
    assert sorted(shuffled[:8]) == sorted(shuffled[8:]) == list("abcdefgh")
    assert shuffled[:8] != shuffled[8:]
    with pytest.raises(ValueError, match="at least one file name"):
        inputs.string_input_producer([], Coordinator())


async def test_read_up_to_stops_at_a_files_end(tmp_path):
    paths, reader = make_files(tmp_path, [300, 0, 4], compression=["gzip", "none"]), inputs.TFRecordReader()
    async with Coordinator() as coordinator:
        names = inputs.string_input_producer(paths, coordinator, 1, shuffle=False)
        assert await reader.read(names) == (f"{paths[0]}:0", example(0))
        keys, values = await reader.read_up_to(names, 1000)
        assert (keys[-1], values) == (f"{paths[0]}:{offset_of(299)}", [example(n) for n in range(1, 300)])
        assert [len((await reader.read_up_to(names, 2))[1]) for _ in range(2)] == [2, 2]
        with pytest.raises(OutOfRangeError):
            await reader.read_up_to(names, 2)


async def test_two_readers_share_the_names_and_cancelling_loses_nothing(tmp_path):
    paths, got = make_files(tmp_path, [300] * 5), []

    async def drain(reader):
        for timeout in itertools.cycle([0, 0.0005, None]):
            try:
                async with asyncio.timeout(timeout):
                    values = (await reader.read_up_to(names, 280))[1]
                got.extend(values)
            except TimeoutError:
                continue

    async with Coordinator() as coordinator:
        names = inputs.string_input_producer(paths, coordinator, 1)
        for _ in range(2):
            coordinator.spawn(drain(inputs.TFRecordReader()))
        await coordinator.join()
    assert sorted(got) == sorted(map(example, range(1500)))


async def test_a_reader_lets_go_with_its_coordinator_and_can_go_on(tmp_path):
    (path,), before = make_files(tmp_path, [3000], padding=10_000), baseline()
    names, reader = FIFOQueue(1), inputs.TFRecordReader()
    await names.enqueue(path)
    async with Coordinator():
        await reader.read(names)
    assert is_back_to(before)
    assert (await reader.read_up_to(names, 5000))[1] == [example(n, 10_000) for n in range(1, 3000)]


async def test_damage_comes_after_every_record_before_it(tmp_path):
    (path,), names, reader = make_files(tmp_path, [10]), FIFOQueue(1), inputs.TFRecordReader()
    flip(path, offset_of(7) + 13)
    await names.enqueue(path)
    assert len((await reader.read_up_to(names, 9))[1]) == 7
    with pytest.raises(DataLossError, match="record 7"):
        await reader.read(names)


def counting(count, make):
    numbers = iter(range(count))

    async def produce():
        if (number := next(numbers, None)) is None:
            raise OutOfRangeError
        return make(number)

    return [produce, produce]


async def test_batches_stack_each_field():
    async with Coordinator() as coordinator:
        producers = counting(7, lambda n: (np.full(2, n), {"text": b"a\0", "n": n}))
        got = [batch async for batch in inputs.batch(producers, coordinator, 3, 2)]
        assert [batch[0].shape for batch in got] == [(3, 2), (3, 2), (1, 2)]
        assert got[2][1]["text"].tolist() == [b"a\0"]
        shuffled = inputs.shuffle_batch(counting(50, int), coordinator, 8, 20, 10, seed=0)
        numbers = np.concatenate([batch async for batch in shuffled]).tolist()
        assert sorted(numbers) == list(range(50)) != numbers


async def test_fields_that_cannot_be_stacked():
    async def main():
        async with Coordinator() as coordinator:
            await inputs.batch(counting(4, lambda n: {"x": np.zeros(n)}), coordinator, 2, 2).dequeue()

    with pytest.raises(ValueError, match="field 'x' cannot be stacked"):
        await main()
