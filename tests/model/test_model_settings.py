"""Each model setting has its documented effect, and padding has no effect."""

import pytest
import torch
from torch.testing import assert_close
from toy import compute_losses

from svcr.model.cues import compute_peer_features
from svcr.model.fusion import compute_log_pair_means
from svcr.model.geometry import select_pairs
from svcr.model.layers import apply_dropout
from svcr.model.losses import compute_anchor_loss, compute_refclip_loss
from svcr.model.tensors import Images, Scores
from svcr.model.text import drop_words
from svcr.padding import ABSENT, PAD


def compute_unary_scores(model, batch):
    s, s_c = model.encode_text(batch["sentences"], batch["subjects"])
    return model.score(model.encode_image(Images.from_batch(batch)), s[None], s_c[None]).unary


def unary_scores_depend_on(model, batch, column):
    permuted_batch = batch | {column: batch[column].roll(1, 0)}
    return not torch.allclose(compute_unary_scores(model, batch), compute_unary_scores(model, permuted_batch))


@pytest.mark.parametrize(
    ("settings", "expected_terms"),
    [
        ({"uor": False}, "L_una L_pair L_cons"),
        ({"relations": "none"}, "L_una L_div"),
        ({"relations": "urr"}, "L_una L_div"),
        ({"loss_div": 0}, "L_una L_pair L_cons"),
        ({"loss_cons": 0}, "L_una L_pair L_div"),
        ({"loss_pair": 0}, "L_una L_cons L_div"),
        ({"recipe": "refclip"}, "L_una"),
    ],
)
def test_settings_select_loss_terms(build_model, batch, settings, expected_terms):
    model = build_model(**settings)
    assert list(compute_losses(model, batch)) == expected_terms.split()


@pytest.mark.parametrize(
    ("column", "dependent_settings", "independent_settings"),
    [
        ("subjects", {}, {"alignment": "flat"}),
        ("sentences", {}, {"subject_encoding": "alone"}),
        ("boxes", {}, {"position_code": False}),
        ("depth", {}, {"position_code": False}),
        ("boxes", {"position_code": False, "relations": "urr"}, {"position_code": False, "relations": "none"}),
        ("classes", {"class_cue": True}, {}),
        ("colour", {"colour_cue": True}, {}),
        ("classes", {"peer_cue": True}, {}),
    ],
)
def test_settings_select_inputs_of_unary_scores(build_model, batch, column, dependent_settings, independent_settings):
    assert unary_scores_depend_on(build_model(**dependent_settings), batch, column)
    assert not unary_scores_depend_on(build_model(**independent_settings), batch, column)


def test_objects_equal_anchors_only_without_uor(build_model, batch):
    for uor in (False, True):
        embedding = build_model(uor=uor, similarity="dot").encode_image(Images.from_batch(batch))
        assert torch.equal(embedding.objects, embedding.anchors) is not uor


def test_bases_sets_number_of_basis_vectors(build_model):
    assert build_model(bases=11).uor.bases.shape == (11, 16)


def test_only_dot_similarity_scales_with_vector_norm(build_model, batch):
    for similarity, expected_scale in (("cosine", 1), ("dot", 3)):
        model = build_model(similarity=similarity)
        embedding = model.encode_image(Images.from_batch(batch))
        s = torch.randn(1, 1, 16)
        assert_close(model.score(embedding, s, 3 * s).unary[0], expected_scale * model.score(embedding, s, s).unary[0])


@pytest.mark.parametrize(("settings", "expected_count"), [({}, 2), ({"routed_experts": 1}, 1)])
def test_routed_experts_limits_nonzero_routing_weights(build_model, batch, settings, expected_count):
    weights = build_model(**settings).router.compute_routing_weights(batch["features.0"], batch["mask"])
    assert ((weights > 0).sum(1) == expected_count).all()


@pytest.mark.parametrize("noise_setting", ["word_noise", "dropout"])
def test_noise_applies_only_in_training(build_model, batch, noise_setting):
    noiseless_settings = {"word_noise": 0, "dropout": 0}
    model = build_model(**noiseless_settings | {noise_setting: 0.5})
    # Evaluation encodes repeated sentences once, and a kernel's rounding can depend on the row count.
    torch.testing.assert_close(
        compute_unary_scores(model, batch),
        compute_unary_scores(build_model(**noiseless_settings).train(), batch),
        atol=1e-4,
        rtol=0,
    )
    assert not torch.allclose(compute_unary_scores(model, batch), compute_unary_scores(model.train(), batch))


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_dropout_zeroes_expected_fraction_and_preserves_mean(probability):
    torch.manual_seed(0)
    dropped = apply_dropout(torch.ones(333, 301), probability, training=True)
    assert (dropped == 0).float().mean() == pytest.approx(probability, abs=0.005)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - probability)])


def test_drop_words_preserves_order_and_at_least_one_token():
    torch.manual_seed(0)
    tokens = torch.tensor([0, 1, 2, 3, PAD, PAD]).repeat(500, 1)
    sentences, subjects = drop_words(tokens, tokens.where(tokens % 2 == 1, PAD), 0.5)
    assert torch.equal(subjects, sentences.where(sentences % 2 == 1, PAD))
    rows = [[token for token in row if token != PAD] for row in sentences.tolist()]
    assert all(row and row == sorted(set(row)) for row in rows)
    assert sum(map(len, rows)) / 500 == pytest.approx(2, abs=0.2)


def test_soft_and_hard_positive_losses_match_closed_forms():
    scores = torch.tensor([[[2.0, 1.0], [0.0, 0.0]], [[0.0, 0.0], [2.0, 1.0]]])
    negative_mask = ~torch.eye(2, dtype=torch.bool)
    e = torch.e
    confidence = torch.tensor([[0.8, 0.4]]).expand(2, -1)
    assert compute_anchor_loss(scores, confidence, negative_mask).exp() == pytest.approx(1 + 2 / (e**2 + e / 2))
    assert compute_refclip_loss(scores, negative_mask).exp() == pytest.approx(1 + 2 / e**2)


def test_duplicate_image_is_not_a_negative(build_model, batch):
    model = build_model()
    losses = compute_losses(model, batch | {"image": torch.zeros(6)})
    assert losses["L_una"] == losses["L_pair"] == 0


@pytest.mark.parametrize("recipe", ["paper", "plus", "dvin"])
def test_padding_anchors_do_not_affect_losses(build_model, batch, recipe):
    model = build_model(recipe, word_dropout=0)
    random_values = {name: torch.rand_like(batch[name]) for name in ("features.0", "features.1", "colour", "classes")}
    perturbed_batch = batch | {
        name: batch[name].where(batch["mask"][..., None], values) for name, values in random_values.items()
    }
    assert_close(compute_losses(model, perturbed_batch), compute_losses(model, batch))


def test_peer_features_count_only_same_class():
    boxes = torch.tensor([[[x, 0.4, x + 0.1, 0.6] for x in (0.0, 0.3, 0.6, 0.9)]])
    classes = torch.eye(2)[[0, 1, 0, 0]][None]
    images = Images([], boxes, torch.ones(1, 4, dtype=torch.bool), torch.ones(1, 4), {"classes": classes})
    right_peer_counts = ((compute_peer_features(images)[0, :, 0] + 1) / 2).expm1()
    assert right_peer_counts.tolist() == pytest.approx([2, 0, 1, 0], abs=0.01)


def test_empty_subject_chunk_falls_back_to_sentence(build_model, batch):
    s, s_c = build_model().encode_text(batch["sentences"], torch.full_like(batch["subjects"], PAD))
    assert torch.equal(s, s_c)


def test_log_pair_means_are_independent_of_anchor_count(build_model, batch):
    for partners in (None, 2):
        pairs = select_pairs(Images.from_batch(batch), partners)
        pooled = compute_log_pair_means(torch.where(pairs.mask, 0.7, ABSENT)[:, None], pairs)[:, 0]
        assert_close(pooled, torch.where(batch["mask"], 0.7, ABSENT))


@pytest.mark.parametrize("recipe", ["paper", "plus"])
def test_gradients_are_finite_with_single_anchor_and_large_scores(build_model, batch, recipe):
    model = build_model(recipe)
    model.prr.relation.last.weight.data *= 1e4
    batch["mask"][3, 1:] = False
    sum(compute_losses(model, batch).values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_contrast_fused_backpropagates_unary_loss_to_prr(build_model, batch):
    for contrast_fused in (True, False):
        model = build_model("plus", contrast_fused=contrast_fused)
        compute_losses(model, batch)["L_una"].backward()
        assert (model.prr.relation.last.weight.grad is not None) is contrast_fused


def test_pruned_fusion_is_independent_of_pair_counts(build_model, batch):
    model = build_model(partners=2, **{"lambda": 1})
    embedding = model.encode_image(Images.from_batch(batch))
    uniform_scores = Scores(torch.zeros(6, 1, 7), torch.where(embedding.pairs.mask, 0.0, ABSENT)[:, None])
    assert_close(model.fuse(embedding, uniform_scores)[0, 0].float(), torch.full((7,), 2.0))
