import numpy as np
import pytest
import torch
from torchvision.ops import box_iou, nms

from svcr.boxes import compute_exact_iou, compute_iou, suppress_duplicates
from svcr.extract.detectors.selection import NMS_IOU, REJECTED, select_by_nms


@pytest.fixture(params=range(3))
def boxes(request):
    generator = torch.Generator().manual_seed(request.param)
    corners = 0.2 * torch.rand(40, 2, generator=generator)
    return torch.cat([corners, corners + 0.2 + 0.3 * torch.rand(40, 2, generator=generator)], -1)


def test_iou_equals_torchvision_for_tensors_and_arrays(boxes):
    expected = box_iou(boxes, boxes)
    torch.testing.assert_close(compute_iou(boxes[:, None], boxes), expected)
    np.testing.assert_allclose(compute_exact_iou(boxes.numpy()[:, None], boxes.numpy()), expected, atol=1e-6)


def test_suppression_equals_torchvision(boxes):
    scores = torch.linspace(1, 0.1, len(boxes))
    expected = nms(boxes, scores, NMS_IOU).tolist()
    assert 1 < len(expected) < len(boxes)

    is_duplicate = (box_iou(boxes, boxes) > NMS_IOU).fill_diagonal_(False)
    is_suppressed = suppress_duplicates(torch.arange(len(boxes))[None, None], is_duplicate[None])
    assert (~is_suppressed[0, 0]).nonzero().flatten().tolist() == expected
    confidence, indices = select_by_nms(boxes[None], scores[None], len(boxes))
    assert indices[confidence != REJECTED].tolist() == expected
