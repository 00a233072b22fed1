import pytest
import torch
from torchvision.ops import nms

from svcr.extract.detectors import selection


def generate_random_boxes(image_count, box_count, seed):
    generator = torch.Generator().manual_seed(seed)
    centre, size = torch.rand(2, image_count, box_count, 2, generator=generator)
    return selection.convert_to_corners(30 * centre, 20 + 40 * size), torch.rand(
        image_count, box_count, generator=generator
    )


@pytest.mark.parametrize("candidate_count", [1, 20, 2000])
def test_nms_matches_torchvision(candidate_count):
    boxes, scores = generate_random_boxes(3, candidate_count, seed=candidate_count)
    confidence, index = selection.select_by_nms(boxes, scores, 32)
    for row in range(3):
        expected = nms(boxes[row], scores[row], selection.NMS_IOU)[:32]
        assert index[row][confidence[row] > selection.REJECTED].tolist() == expected.tolist()


def test_nms_rejects_empty_boxes():
    boxes = torch.tensor([[[5, 5, 5, 9], [0, 0, 4, 4], [9, 0, 9, 9], [6, 9, 9, 9]], [[0, 0, 0, 0]] * 4]).float()
    confidence, index = selection.select_by_nms(boxes, torch.tensor([[0.9, 0.1, 0.8, 0.7]] * 2), 3)
    selected_boxes = selection.gather_rows(boxes, index)
    first_image, second_image = selection.split_by_image(selected_boxes, confidence, selected_boxes, selected_boxes)
    assert first_image.boxes.tolist() == [[0, 0, 4, 4]]
    assert len(second_image.boxes) == len(second_image.features) == 0


def test_grid_rule_ranks_cells_by_mean_objectness_and_selects_most_confident_box():
    objectness = torch.tensor([[[0.9, 0.0], [0.5, 0.6], [0.1, 0.2], [1.0, 1.0]]])
    boxes = torch.tensor([[[0.0, 0, 1, 1]] * 6 + [[0.0, 0, 0, 1]] * 2])  # the last cell lies in the padding
    confidence, index = selection.select_best_cells(boxes, objectness, 32)
    assert confidence[0].tolist() == pytest.approx([0.55, 0.45, 0.15, selection.REJECTED])
    assert index[0, :3].tolist() == [3, 0, 5]


def test_boxes_are_scaled_to_original_pixels_and_clipped():
    boxes = torch.tensor([[[10.0, 0, 60, 45]]])
    assert selection.scale_to_original(boxes, [(0, 20, 100, 70)], [(200, 100)])[0, 0].tolist() == pytest.approx(
        [20, 0, 120, 50]
    )


def test_nms_propagates_nan():
    boxes, confidence = torch.full((1, 5, 4), torch.nan), torch.full((1, 5), torch.nan)
    selected_confidence, index = selection.select_by_nms(boxes, confidence, 3)
    (anchors,) = selection.split_by_image(
        selection.gather_rows(boxes, index), selected_confidence, torch.ones(1, 3, 1), torch.ones(1, 3, 1)
    )
    assert anchors.confidence.isnan().any()
