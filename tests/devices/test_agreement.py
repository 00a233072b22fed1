"""Each device and precision agrees with the CPU in fp32. The GPU cases are skipped without a GPU."""

import numpy as np
import pytest
import torch
import toy
from torch.nn.functional import linear

import svcr
from svcr.cache.store import Cache
from svcr.device import use_precision
from svcr.evaluation.result import PREDICTED_BOX_COLUMNS
from svcr.guide.config import GuideConfig
from svcr.inference.features import choose_models, get_feature_widths
from svcr.model.svcr import SVCR
from svcr.text.vocabulary import Vocabulary
from svcr.train.cuda_graph import EAGER_STEPS
from svcr.train.dataset import Corpus, TrainingSet, select_training_splits
from svcr.train.loop import Trainer, fork_torch_state

CPU = torch.device("cpu")
NO_NOISE_OVERRIDES = {"dropout": 0, "word_noise": 0, "word_dropout": 0}  # random numbers differ between devices
RECIPES = {"paper": ("paper", {}), "pruned": ("paper", {"partners": 3}), "plus": ("plus", {})}


def run_training_steps(cache_directory, name, device, precision, step_count):
    """Train RECIPES[name], and return the (step_count, losses) loss values and the last step's flattened gradient."""
    recipe_name, overrides = RECIPES[name]
    recipe = svcr.Recipe.load(
        recipe_name, toy.TINY_OVERRIDES | NO_NOISE_OVERRIDES | overrides | {"consistent_anchors": 2}
    )
    cache = Cache(cache_directory)
    vocabulary = Vocabulary.from_source(recipe.word_vectors, [])
    infos = [model.info for model in choose_models(cache, recipe)]
    corpus = Corpus(cache, select_training_splits(cache, ()), [recipe], device)
    batches = TrainingSet(corpus, infos[0].class_names, vocabulary, recipe, 0, GuideConfig()).iterate_batches(
        np.random.default_rng(0)
    )
    with fork_torch_state(device):
        torch.manual_seed(0)
        model = SVCR(recipe, get_feature_widths(infos, recipe), vocabulary.vectors).to(device)
        trainer = Trainer(model, recipe, precision, steps=100)
        results = [trainer.train_epoch([next(batches)], step) for step in range(step_count)]
    losses = [[value for name, value in result.items() if name.startswith("L_")] for result in results]
    gradients = [parameter.grad.flatten().cpu() for parameter in model.parameters() if parameter.grad is not None]
    return torch.tensor(losses), torch.cat(gradients)


def compute_relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", RECIPES)
def test_losses_and_gradients_match_cpu_fp32(toy_cache, backend, name):
    losses, gradient = run_training_steps(toy_cache, name, *backend, step_count=1)
    expected_losses, expected_gradient = run_training_steps(toy_cache, name, CPU, "fp32", step_count=1)
    assert compute_relative_error(losses, expected_losses) < 0.01
    assert compute_relative_error(gradient, expected_gradient) < 0.15  # rounding can flip a ReLU or a top-k


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("name", RECIPES)
def test_cuda_graph_losses_match_eager_losses(toy_cache, backend, name, monkeypatch):
    if backend[0].type != "cuda":
        pytest.skip("only a GPU records a graph")
    graph_losses, _ = run_training_steps(toy_cache, name, *backend, step_count=EAGER_STEPS + 4)
    monkeypatch.setenv("SVCR_CUDA_GRAPHS", "0")
    eager_losses, _ = run_training_steps(toy_cache, name, *backend, step_count=EAGER_STEPS + 4)
    assert compute_relative_error(graph_losses, eager_losses) < 0.01


@pytest.mark.parametrize("recipe", ["paper", "plus"])
def test_training_converges_and_predictions_match_cpu(toy_cache, backend, recipe):
    options = {"device": str(backend[0]), "precision": backend[1]}
    run = svcr.train_model(cache=toy_cache, recipe=recipe, overrides=toy.TINY_OVERRIDES | {"epochs": 8}, **options)
    (backend_result,) = svcr.evaluate(run, **options)
    (cpu_result,) = svcr.evaluate(run, device="cpu")
    assert run.record.precision == backend[1]
    assert cpu_result.accuracy >= 90
    assert (backend_result.predictions[PREDICTED_BOX_COLUMNS] == cpu_result.predictions[PREDICTED_BOX_COLUMNS]).all(
        axis=1
    ).mean() >= 0.95

    row = backend_result.predictions.loc[backend_result.predictions["score"].idxmax()]
    predictor = svcr.Predictor(run, models=[toy.SquareDetector(), toy.CentreColourExpert()], **options)
    assert predictor.embed(row["path"]).find(row["text"]).box == tuple(row[PREDICTED_BOX_COLUMNS])


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("slice_weight", [lambda w: w[:, :300].contiguous(), lambda w: w[:, :300], lambda w: w[:300].T])
def test_optimized_fp32_linear_matches_torch(slice_weight, has_bias):
    torch.manual_seed(0)
    shapes = [(4, 25, 300), (400, 400)]
    if has_bias:
        shapes.append((400,))
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def compute_output_and_gradients():
        x, weight, *optional_bias = leaves
        y = linear(x, slice_weight(weight), *optional_bias).mul_(0.1)
        return y, *torch.autograd.grad(y.sin().sum(), leaves)

    with use_precision("fp32", CPU):
        actual = compute_output_and_gradients()
    torch.testing.assert_close(actual, compute_output_and_gradients(), rtol=1e-4, atol=1e-4)
