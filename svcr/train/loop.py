"""The training loop: batch, losses, backward, step and moving average."""

import copy
import gc
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np
import torch
from torch import Tensor

from svcr.device import Precision, is_out_of_memory, use_precision
from svcr.errors import SvcrError
from svcr.inference.features import CPU
from svcr.model.svcr import SVCR
from svcr.model.tensors import Batch
from svcr.progress import track_progress
from svcr.runs.recipe import Recipe
from svcr.runs.run import Run, find_best_epoch
from svcr.train.cuda_graph import GraphedStep, StepFunction, supports_cuda_graph
from svcr.train.dataset import TrainingSet
from svcr.train.validation import Validation

ADAM_BETAS = 0.9, 0.98
FINAL_LR_FRACTION = 0.01  # of the peak learning rate
INITIAL_LOSS_SCALE = 256.0  # with torch's default of 65,536, a short fp16 run would skip most of its steps
MAX_CHECKPOINT_TIME_FRACTION = 0.03  # of the training time
log = logging.getLogger(__name__)

EpochCallback = Callable[[dict[str, float]], object]


class Trainer:
    """A model, its optimizer and the exponential moving average (EMA) of its state, for `steps` steps in total."""

    def __init__(self, model: SVCR, recipe: Recipe, precision: Precision, steps: int) -> None:
        self.model = model.train()
        self.recipe = recipe
        self.precision = precision
        self.steps = steps
        self.device = next(model.parameters()).device
        is_cuda = self.device.type == "cuda"
        self.lr = torch.zeros((), device=self.device)  # a tensor, so that a CUDA graph reads its current value
        self.optimizer = torch.optim.Adam(model.parameters(), self.lr, ADAM_BETAS, fused=True, capturable=is_cuda)
        self.scaler = torch.amp.GradScaler(self.device.type, INITIAL_LOSS_SCALE, enabled=precision == "fp16")
        self.ema = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        self.best_ema: dict[str, Tensor] = {}  # the EMA at the best epoch, with --keep-best
        self._run_step: StepFunction = GraphedStep(self.step) if is_cuda and supports_cuda_graph(model) else self.step

    def train_epoch(self, batches: Iterable[Batch], first_step: int) -> dict[str, float]:
        """Take a step on each batch, and return the mean of each loss and of the gradient norm."""
        metric_keys, step_values = [], []
        for step, batch in enumerate(batches, first_step):
            self.lr.fill_(compute_learning_rate(step, self.steps, self.recipe))
            self.model.progress.fill_(step / self.steps)
            metrics = self._run_step(batch)
            self.update_ema(step)
            metric_keys += [(step, name) for name in metrics]
            step_values.append(torch.stack(list(metrics.values())).float())
            # On a GPU this check would synchronize, so there it is deferred to the end of the epoch.
            if step_values[-1].is_cpu and not step_values[-1].isfinite().all():
                break
        return _average_metrics(metric_keys, torch.cat(step_values).tolist(), step_count=len(step_values))

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """Take one optimizer step, and return each loss and the gradient norm.

        It never synchronizes with the GPU, so a CUDA graph can capture it.
        """
        self.optimizer.zero_grad()
        with use_precision(self.precision, self.device):
            losses = self.model.losses(batch, self.model(batch))
        _validate_losses(losses)
        self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()  # the scaler is enabled only in fp16
        self.scaler.unscale_(self.optimizer)
        gradient_norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.scaler.is_enabled():  # overflows are expected: the scaler skips those steps and lowers its scale
            gradient_norm = gradient_norm.nan_to_num(0, 0)
        return {name: loss.detach() for name, loss in losses.items()} | {"gradient_norm": gradient_norm}

    def update_ema(self, step: int) -> None:
        """Move the EMA towards the model's state after the zero-based `step`."""
        # The decay starts low, or a short run's EMA would stay close to the random initialization.
        decay = min(self.recipe.ema, (1 + step) / (10 + step))
        state = self.model.state_dict()
        float_names = [name for name, tensor in state.items() if tensor.is_floating_point()]
        torch._foreach_lerp_([self.ema[name] for name in float_names], [state[name] for name in float_names], 1 - decay)
        for name in state.keys() - float_names:  # integer buffers, such as counters, are copied
            self.ema[name].copy_(state[name])

    def state_dict(self) -> dict[str, Tensor]:
        """Return every tensor that resuming needs, keyed by "GROUP/NAME", such as "ema/uor.bases"."""
        groups = {"model": self.model.state_dict(), "ema": self.ema, "best": self.best_ema}
        groups["scaler"] = {name: torch.tensor(value) for name, value in self.scaler.state_dict().items()}
        for name, parameter in self.model.named_parameters():
            for group, tensor in self.optimizer.state.get(parameter, {}).items():
                groups.setdefault(group, {})[name] = tensor
        return {f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Load the tensors that `Trainer.state_dict` returned."""
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in state.items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = tensor.to(self.device, copy=True)
        self.model.load_state_dict(groups.pop("model"))
        self.ema = groups.pop("ema")
        self.best_ema = groups.pop("best", {})
        self.scaler.load_state_dict({name: value.item() for name, value in groups.pop("scaler", {}).items()})
        for name, parameter in self.model.named_parameters():  # the remaining groups are the optimizer's
            self.optimizer.state[parameter] = {
                group: tensors[name] for group, tensors in groups.items() if name in tensors
            }


def compute_learning_rate(step: int, total_steps: int, recipe: Recipe) -> float:
    """Return the rate at the zero-based `step`: a linear warm-up, then a cosine decay to FINAL_LR_FRACTION."""
    warmup_steps = int(recipe.warmup * total_steps)
    if step < warmup_steps:
        return recipe.learning_rate * (step + 1) / warmup_steps
    cosine = (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2
    return recipe.learning_rate * (FINAL_LR_FRACTION + (1 - FINAL_LR_FRACTION) * cosine)


def fit_run(
    run: Run,
    build_model: Callable[[], SVCR],
    dataset: TrainingSet,
    validations: Sequence[Validation],
    on_epoch: EpochCallback,
) -> None:
    """Train `run` from its last checkpoint to its last epoch, and save its weights.

    If the GPU runs out of memory, the features move to host memory and training restarts from the last checkpoint.
    """
    arrays = dataset.features.loaded_arrays
    arrays.move_to_device(dataset.features.device)
    while True:
        try:
            with fork_torch_state(dataset.features.device):
                torch.manual_seed(run.record.seed)
                return _train_epochs(run, build_model(), dataset, validations, on_epoch)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        if arrays.storage_device == CPU:
            raise SvcrError(
                "A step does not fit in GPU memory. Lower batch_size, or with many anchors use --set partners=16."
            )
        log.info("The GPU ran out of memory, so the features are moved to host memory")
        gc.collect()  # free the failed step's tensors
        arrays.move_to_device(CPU)


def _train_epochs(
    run: Run, model: SVCR, dataset: TrainingSet, validations: Sequence[Validation], on_epoch: EpochCallback
) -> None:
    record, epoch_count = run.record, dataset.recipe.epochs
    # `to` makes the copy's LSTM weights contiguous again, as cuDNN needs.
    ema_model = copy.deepcopy(model).to(dataset.features.device).eval() if validations else model
    trainer = Trainer(model, dataset.recipe, record.precision, steps=epoch_count * dataset.steps_per_epoch)
    state, history = run.read_checkpoint()
    if history:
        log.info("Resuming after epoch %d", len(history))
        trainer.load_state_dict(state)
    del state

    next_checkpoint_time = 0.0
    for epoch in range(len(history) + 1, epoch_count + 1):
        # Seeding each epoch separately makes the weights independent of resuming and of validation.
        rng = np.random.default_rng([record.seed, epoch - 1])
        torch.manual_seed(rng.integers(2**62))
        start_time = time.perf_counter()
        batches = track_progress(
            dataset.iterate_batches(rng), f"Epoch {epoch}/{epoch_count}", dataset.steps_per_epoch, "step"
        )
        with closing(batches):
            means = trainer.train_epoch(batches, first_step=(epoch - 1) * dataset.steps_per_epoch)
        metrics = {"epoch": epoch, **means, "seconds": time.perf_counter() - start_time}
        history.append(metrics)
        all_steps_skipped = epoch == epoch_count and not any(entry["gradient_norm"] for entry in history)
        if record.precision == "fp16" and (all_steps_skipped or trainer.scaler.get_scale() < 1):
            raise SvcrError("Training stopped: its gradients overflow in fp16. Use --precision bf16 or fp32.")

        if validations:
            ema_model.load_state_dict(trainer.ema)
            metrics.update({validation.name: validation.measure_accuracy(ema_model) for validation in validations})
        if record.keep_best and find_best_epoch(history, record.keep_best) == epoch:
            trainer.best_ema = copy.deepcopy(trainer.ema)
        run.write_metrics(history)
        log_fields = [f"{name} {value:.4g}" for name, value in means.items() if name.startswith("L_")]
        log_fields += [f"{validation.name} {metrics[validation.name]:.1f}%" for validation in validations]
        log.info("epoch %d/%d  %s  %.1f s", epoch, epoch_count, "  ".join(log_fields), metrics["seconds"])

        if (now := time.perf_counter()) >= next_checkpoint_time and epoch < epoch_count:
            run.write_checkpoint(trainer.state_dict(), history)
            next_checkpoint_time = now + (time.perf_counter() - now) / MAX_CHECKPOINT_TIME_FRACTION
        on_epoch(dict(metrics))
    run.finish(trainer.best_ema or trainer.ema)


def _validate_losses(losses: dict[str, Tensor]) -> None:
    """Raise `SvcrError` for a misnamed or non-scalar loss, which a plugin may return."""
    for name, loss in losses.items():
        if not name.startswith("L_") or not isinstance(loss, Tensor) or loss.ndim:
            raise SvcrError(f"The loss {name!r} must have a name that begins with L_, and be a scalar tensor.")


def _average_metrics(keys: list[tuple[int, str]], values: list[float], step_count: int) -> dict[str, float]:
    """Return each metric's mean over `step_count` steps. A metric counts as 0 at a step that lacks it.

    Args:
        keys: The step and the metric name of each of `values`.

    Raises:
        SvcrError: If a value is not finite.
    """
    means: dict[str, float] = {}
    for (step, name), value in zip(keys, values, strict=True):
        if not math.isfinite(value):
            raise SvcrError(
                f"Training stopped: {name} became {value} at step {step + 1}, and no weights were saved from it. "
                "Try a lower learning_rate, or a higher temperature."
            )
        means[name] = means.get(name, 0) + value / step_count
    return means


@contextmanager
def fork_torch_state(device: torch.device) -> Iterator[None]:
    """Make `device` the current CUDA device if it is one, and restore torch's random state on exit."""
    cuda_devices = [device] if device.type == "cuda" else []
    with torch.cuda.device(device if cuda_devices else -1), torch.random.fork_rng(cuda_devices):
        yield
