"""Training and prediction with tests/literal.py: tensors in memory, padded sentences and eager torch."""

import literal
import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.training import TrainingSetup
from svcr.device import DTYPES, Precision
from svcr.model.svcr import SVCR
from svcr.model.tensors import Batch, Images
from svcr.train.loop import ADAM_BETAS


def create_autocast(precision: Precision, device: torch.device) -> torch.autocast:
    """Return torch's plain autocast context for `precision`."""
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32")


class LiteralStepRunner:
    """Runs training steps with the literal equations, and torch's default Adam and moving average."""

    def __init__(self, setup: TrainingSetup, precision: Precision) -> None:
        self.autocast = create_autocast(precision, setup.device)
        self.recipe = setup.recipe
        self.model = setup.build_model()
        self.batches = setup.iter_batches()
        self.optimizer = torch.optim.Adam(self.model.parameters(), self.recipe.learning_rate, ADAM_BETAS)
        self.averaged_model = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(self.recipe.ema))

    def run_steps(self, step_count: int) -> None:
        for _ in range(step_count):
            batch = next(self.batches)
            inputs = Images.from_batch(batch), batch["sentences"], batch["subjects"], batch["image"]
            self.optimizer.zero_grad()
            with self.autocast:
                losses = literal.compute_losses(self.model, *inputs, self.recipe)
            sum(losses.values()).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip)
            self.optimizer.step()
            self.averaged_model.update_parameters(self.model)


@torch.inference_mode()
def predict_literally(model: SVCR, batch: Batch, sentences: Tensor, subjects: Tensor) -> Tensor:
    """Return the index of each sentence's best anchor. `batch` has one image per sentence, including duplicates."""
    unary, pair = literal.compute_scores(model, Images.from_batch(batch), sentences, subjects, "bkd,bd->bk")
    return literal.compute_fused_scores(model, unary, pair)[:, 0].argmax(-1)
