"""End-to-end extraction and training on generated scenes: the model learns relations, positions and negation."""

import pytest
import torch
import toy

import svcr

SMALL_SETTINGS = {"width": 64, "heads": 2, "bases": 16, "attention_layers": 1, "epochs": 30, "learning_rate": 3e-3}
SIDES = [("left", 0, 0), ("right", 0, toy.GRID_SIZE - 1), ("top", 1, 0), ("bottom", 1, toy.GRID_SIZE - 1)]


@pytest.fixture(autouse=True)
def use_one_thread():
    """These models are too small to gain from a second thread, which would slow the other test process."""
    torch.set_num_threads(1)


def build_scene_cache(directory, train_scene, val_scene, train_count, **options):
    toy.write_split(directory, "toy/train", train_count, seed=0, scene=train_scene)
    toy.write_split(directory, "toy/val", 300, seed=1, scene=val_scene)
    return toy.extract_features(directory, directory / "cache", **options).cache


def measure_accuracy(cache, recipe, settings):
    (result,) = svcr.evaluate(svcr.train_model(cache=cache, recipe=recipe, overrides=settings))
    print(f"{recipe} {settings}: {result.accuracy:.1f}")
    return result.accuracy


def test_full_model_learns_relations_and_flat_model_does_not(tmp_path):
    cache = build_scene_cache(tmp_path, toy.sample_relation_scene, toy.sample_relation_scene, 1500)
    settings = SMALL_SETTINGS | {"anchors": 7}
    full_accuracy = measure_accuracy(cache, "paper", settings)
    flat_accuracy = measure_accuracy(
        cache, "paper", settings | {"uor": False, "relations": "none", "alignment": "flat"}
    )
    assert full_accuracy >= 85 and full_accuracy - flat_accuracy >= 30


def sample_side_scene(rng):
    """Return three squares of one colour, of which only the target is at the side that the sentence names."""
    side, axis, edge = SIDES[rng.integers(len(SIDES))]
    while True:
        cells = toy.sample_cells(rng, 3)
        if [cell[axis] == edge for cell in cells] == [True, False, False]:
            return dict.fromkeys(cells, rng.choice(list(toy.COLOURS))), f"the chip on the {side}", cells[0]


def test_pooled_subject_learns_position_words_outside_the_chunk(tmp_path):
    cache = build_scene_cache(tmp_path, sample_side_scene, sample_side_scene, 400)
    settings = toy.TINY_OVERRIDES | {"anchors": 3, "epochs": 12}
    assert measure_accuracy(cache, "paper", settings) >= 80
    # The subject chunk is "the chip", which contains no position word.
    assert measure_accuracy(cache, "paper", settings | {"lambda": 0}) >= 80
    assert measure_accuracy(cache, "paper", settings | {"lambda": 0, "subject_encoding": "alone"}) < 50


class OneClassDetector(toy.SquareDetector):
    def load(self, device):
        self.class_names = ["Paint_Chip"]

    def detect(self, inputs, sizes, count):
        detections = super().detect(inputs, sizes, count)
        for anchors in detections:
            anchors.classes = anchors.classes.sum(-1, keepdim=True)
        return detections


def sample_two_chip_scene(rng, templates):
    target, distractor = toy.sample_cells(rng, 2)
    ink, other_ink = rng.choice(list(toy.COLOURS), 2, replace=False)
    return {target: ink, distractor: other_ink}, rng.choice(templates).format(ink=ink, other=other_ink), target


@pytest.fixture(scope="module")
def negation_cache(tmp_path_factory):
    negated_templates = ["the chip that is not {other}", "not the {other} chip", "a chip without {other}"]
    return build_scene_cache(
        tmp_path_factory.mktemp("negation"),
        lambda rng: sample_two_chip_scene(rng, ["the {ink} chip"] * 12 + negated_templates),
        lambda rng: sample_two_chip_scene(rng, negated_templates),
        400,
        detector=OneClassDetector(),
    )


def test_plus_learns_negation_from_pseudo_queries(negation_cache):
    settings = {"anchors": 2, "epochs": 60}
    assert measure_accuracy(negation_cache, "plus", settings) >= 90
    assert measure_accuracy(negation_cache, "plus", settings | {"practice_kinds": "position,colour"}) < 90
