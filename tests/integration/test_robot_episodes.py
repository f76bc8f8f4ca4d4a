"""The robot example, on data sets that TensorFlow Datasets wrote, against what it reads from them."""

import json

import pytest
from robot_episodes import CHUNK, HISTORY, main, robot_frames, write_data_sets

import aiotfrec


@pytest.fixture(scope="module")
def weights(need, tf, tmp_path_factory):
    need.module("tensorflow_datasets")
    return write_data_sets(tmp_path_factory.mktemp("robots"))


def frames_of(batches):
    return [
        (text, image.tobytes(), action.tobytes(), mask.tolist())
        for batch in batches
        for text, image, action, mask in zip(
            batch["instruction"], batch["image"], batch["action"], batch["action_mask"], strict=True
        )
    ]


def frames_by_tfds(tfds, folder):
    for episode in tfds.as_numpy(tfds.builder_from_directory(folder).as_dataset("train")):
        steps = list(episode["steps"])
        for now, step in enumerate(steps if steps[0]["language_instruction"] else ()):
            past = [steps[max(n, 0)] for n in range(now - HISTORY + 1, now + 1)]
            future = [steps[min(n, len(steps) - 1)] for n in range(now, now + CHUNK)]
            yield (
                step["language_instruction"],
                b"".join(other["observation"]["image"].tobytes() for other in past),
                b"".join(other["action"].tobytes() for other in future),
                [n < len(steps) for n in range(now, now + CHUNK)],
            )


def test_an_epoch_has_the_frames_that_tfds_reads(need, weights):
    tfds = need.module("tensorflow_datasets")
    theirs = [frame for folder in weights for frame in frames_by_tfds(tfds, folder)]
    ours = frames_of(robot_frames(weights, epochs=1))
    assert sorted(ours) == sorted(theirs)
    assert len({text for text, *_ in ours}) == 18
    assert len({text for text, *_ in ours[:32]}) > 6  # They are shuffled across episodes.


def test_it_resumes_inside_a_group(weights):
    with robot_frames(weights, steps=8) as batches:
        next(batches)
        state = json.loads(json.dumps(batches.state_dict()))
        rest = frames_of(batches)
    assert frames_of(robot_frames(weights, steps=8, state=state)) == rest


def test_the_program_mixes_three_to_one(weights, capsys):
    main([])
    shapes, kitchen, workshop = capsys.readouterr().out.splitlines()
    assert "'image': (64, 2, 64, 64, 3), 'action': (64, 4, 7)" in shapes
    assert abs(int(kitchen.split()[0]) - 960) <= 2 and abs(int(workshop.split()[0]) - 320) <= 2


def test_a_source_goes_by_name(weights):
    data_dir = next(iter(weights)).parents[1]
    (batch,) = aiotfrec.stream(aiotfrec.tfds.source("workshop", data_dir=data_dir, select="steps/is_last"))
    assert [steps.nonzero()[0].tolist() for steps in batch["steps"]["is_last"]] == [
        [length - 1] for length in batch["steps"]["is_last"].row_lengths
    ]
