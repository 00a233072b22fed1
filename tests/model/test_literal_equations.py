"""The optimized model agrees with the reference implementation in tests/literal.py."""

import literal
import pytest
import torch
from torch.testing import assert_close
from toy import compute_losses

from svcr.inference.ranker import Ranker
from svcr.model import prr
from svcr.model.fusion import compute_log_pair_sums, fuse_by_paper_formula
from svcr.model.tensors import Images, Pairs
from svcr.padding import PAD
from svcr.train.loop import Trainer


def compute_model_scores(model, batch):
    embedding = model.encode_image(Images.from_batch(batch))
    s, s_c = model.encode_text(batch["sentences"], batch["subjects"])
    return embedding, model.score(embedding, s[None], s_c[None])


def compute_literal_scores(model, batch):
    return literal.compute_scores(model, Images.from_batch(batch), batch["sentences"], batch["subjects"])


@pytest.mark.parametrize("max_tile_elements", [1, 2_000, 1_000_000])
def test_scores_match_literal_equations(build_model, batch, monkeypatch, max_tile_elements):
    monkeypatch.setattr(prr, "MAX_TILE_ELEMENTS", max_tile_elements)
    model = build_model()
    assert_close(tuple(compute_model_scores(model, batch)[1]), compute_literal_scores(model, batch))


@pytest.mark.parametrize("confidence_prior", [0, 0.7])
def test_losses_and_gradients_match_literal_equations(build_model, batch, confidence_prior):
    model = build_model(confidence_prior=confidence_prior)
    model.uor.bases.data += torch.randn_like(model.uor.bases)  # L_div has no gradient at orthogonal bases
    actual_losses = compute_losses(model, batch)
    expected_losses = literal.compute_losses(
        model, Images.from_batch(batch), batch["sentences"], batch["subjects"], batch["image"], model.settings
    )
    assert list(actual_losses) == ["L_una", "L_pair", "L_cons", "L_div"]
    assert_close(actual_losses, expected_losses)

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    actual_gradients, expected_gradients = (
        torch.autograd.grad(sum(losses.values()), weights) for losses in (actual_losses, expected_losses)
    )
    assert all(gradient.any() for gradient in actual_gradients)
    assert_close(actual_gradients, expected_gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("pair_weight", [0.3, 0.6, 1])
def test_fused_scores_match_literal_equations(build_model, batch, pair_weight):
    model = build_model(**{"lambda": pair_weight})
    mask = batch["mask"][:, None].expand(-1, 6, -1)
    expected = literal.compute_fused_scores(model, *compute_literal_scores(model, batch))
    assert_close(model.fuse(*compute_model_scores(model, batch))[mask].float(), expected[mask])


def test_fusion_preserves_order_when_exp_overflows(build_model, batch):
    embedding, (unary, pair) = compute_model_scores(build_model(), batch)
    unary, pair = unary[:2].double(), pair[:2].double()
    pairs = Pairs(*(part[:2] for part in embedding.pairs))
    fused = fuse_by_paper_formula(unary, compute_log_pair_sums(pair + 5_000, pairs), 0.6)
    assert fused.isfinite().all()
    assert torch.equal(fused.argsort(-1), literal.compute_pair_score(pair).argsort(-1))


def test_padded_text_encoding_equals_packed_encoding(build_model, batch):
    text = build_model(word_sum=True).text
    inputs = batch["sentences"], batch["subjects"] != PAD
    assert_close(text.encode_padded(*inputs), text(*inputs))


@pytest.mark.parametrize(("sentence_count", "max_length"), [(1, 1), (3, 1), (1, 40), (70, 9), (200, 40)])
def test_packing_preserves_values_and_gradients(build_model, sentence_count, max_length):
    text = build_model(word_sum=True).text
    lengths = torch.randint(max_length + 1, (sentence_count, 1)).index_fill(0, torch.tensor(0), max_length)
    tokens = torch.randint(30, (sentence_count, 40)).where(torch.arange(40) < lengths, PAD)

    def compute_values_and_gradients(encode):
        values = encode(tokens, (tokens % 2 == 0) | (torch.arange(40) == 0))[:, lengths[:, 0] > 0]
        return values, torch.autograd.grad(values.sin().mean(), text.parameters())

    assert_close(compute_values_and_gradients(text.encode_packed), compute_values_and_gradients(text.encode_padded))


@pytest.mark.parametrize("method_name", ["encode_packed", "encode_padded"])
def test_duplicate_sentences_get_independent_training_noise(build_model, batch, monkeypatch, method_name):
    model = build_model().train()
    monkeypatch.setattr(model.text, "encode_packed", getattr(model.text, method_name))
    s, s_c = model.encode_text(batch["sentences"], batch["subjects"])
    assert not torch.allclose(s[2], s[5]) and not torch.allclose(s_c[2], s_c[5])  # rows 2 and 5 have the same tokens
    assert (s == s_c).all(1).tolist() == (batch["sentences"] == batch["subjects"]).all(1).tolist()


def test_trainer_averages_saves_and_restores_buffers(build_model, batch):
    def build_trainer():
        model = build_model(word_noise=0, dropout=0)
        model.text.project = torch.nn.Sequential(model.text.project, torch.nn.BatchNorm1d(6))
        return Trainer(model, model.settings, "fp32", steps=2)

    def take_step(trainer, step_index):
        trainer.lr.fill_(1e-3)
        trainer.step(batch)
        trainer.update_ema(step_index)

    uninterrupted, resumed = build_trainer(), build_trainer()
    take_step(uninterrupted, 0)
    resumed.load_state_dict(uninterrupted.state_dict())
    take_step(uninterrupted, 1)
    take_step(resumed, 1)
    assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)

    uninterrupted.model.load_state_dict(uninterrupted.ema)
    assert uninterrupted.model.text.project[1].num_batches_tracked == 2
    assert uninterrupted.model.text.project[1].running_mean.all()


@pytest.mark.parametrize("partners", [6, 7, 50])
def test_pruning_is_exact_when_all_partners_are_retained(build_model, batch, partners):
    dense, pruned = build_model(), build_model(partners=partners)
    assert_close(
        pruned.fuse(*compute_model_scores(pruned, batch)),
        dense.fuse(*compute_model_scores(dense, batch)),
        rtol=1e-5,
        atol=1e-5,
    )
    assert_close(compute_losses(pruned, batch), compute_losses(dense, batch))


@pytest.mark.parametrize("confidence_prior", [0, 0.7])
def test_pruning_preserves_scores_of_retained_pairs(build_model, batch, confidence_prior):
    embedding, scores = compute_model_scores(build_model(partners=2, confidence_prior=confidence_prior), batch)
    all_pair_scores = compute_literal_scores(build_model(confidence_prior=confidence_prior), batch)[1]
    assert scores.pair.shape == (6, 6, 7, 2)
    assert_close(scores.pair, all_pair_scores.gather(-1, embedding.pairs.partner[:, None].expand_as(scores.pair)))


def test_urr_adds_mean_relation_to_each_object(build_model, batch):
    model = build_model(relations="urr", similarity="dot")
    images = Images.from_batch(batch)
    a = literal.compute_anchors(model.router, images)
    pair_mask = literal.compute_pair_mask(images.mask)[..., None]
    mean_relations = (literal.compute_relations(model.prr, a, images.boxes) * pair_mask).sum(2) / pair_mask.sum(2)
    expected = literal.compute_unary_objects(model.uor, a) + mean_relations
    assert_close(model.encode_image(images).objects[images.mask], expected[images.mask])


def test_related_anchor_is_best_partner_of_top_anchor(build_model, batch):
    model = build_model()
    s, s_c = model.encode_text(batch["sentences"], batch["subjects"])
    ranker = Ranker(model.settings, model)
    ranking = ranker.rank(ranker.encode_image(batch), (s[None], s_c[None]), None)
    pair = compute_literal_scores(model, batch)[1]
    best_partner = torch.maximum(pair, pair.mT).argmax(-1)
    assert torch.equal(ranking.related, best_partner.gather(-1, ranking.logits.argmax(-1, keepdim=True))[..., 0])
