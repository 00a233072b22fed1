"""The settings of the model and its losses. The defaults are the `paper` recipe."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Settings(BaseModel):
    """An immutable group of recipe settings. The fields' docstrings generate the table in docs/train.md."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, populate_by_name=True, use_attribute_docstrings=True
    )


class ModelSettings(Settings):
    """The settings that `SVCR` reads."""

    width: int = Field(512, ge=8, le=4096)
    """d: the width of anchors and sentences."""
    routed_experts: int | None = Field(None, ge=1)
    """Keep only this many experts for each image, as DViN does."""
    position_code: bool = True
    """Add an MLP of each anchor's box, and of its depth if that expert is in use."""

    class_cue: bool = False
    """Add the detector's class scores to each anchor."""
    colour_cue: bool = False
    """Add the colours of each anchor's box."""
    peer_cue: bool = False
    """Add each anchor's rank by position and size among the objects of its class."""

    attention_layers: int = Field(3, ge=0, le=24)
    """Self-attention layers after the LSTM."""
    heads: int = Field(8, ge=1)
    """Attention heads."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """Dropout in the attention layers."""

    word_noise: float = Field(0.3, ge=0)
    """The standard deviation of training noise on word vectors, so that similar words get similar encodings."""
    word_sum: bool = False
    """Add a linear map of the summed word vectors to the sentence, to generalize to new combinations of words."""

    uor: bool = True
    """Unary object representation."""
    bases: int = Field(100, ge=1, le=10_000)
    """N: UOR's learned bases."""
    relations: Literal["prr", "urr", "none"] = "prr"
    """Score pairs (`prr`), sum relations back into each anchor (`urr`), or have none."""
    partners: int | None = Field(None, ge=1)
    """m: pair each anchor with only this many others. Unset, it pairs with all."""

    alignment: Literal["compositional", "flat"] = "compositional"
    """Match objects with the subject chunk, or (`flat`) with the whole sentence."""
    subject_encoding: Literal["pooled", "alone"] = "pooled"
    """Pool the subject chunk from the whole sentence's states, or encode its words `alone`."""
    similarity: Literal["cosine", "dot"] = "cosine"
    """How objects are matched with text."""
    temperature: float = Field(0.05, gt=0)
    """Cosines are divided by this."""
    pair_temperature: float = Field(0.1, gt=0, le=1)
    """In L_pair, pooled pair scores are divided by this."""
    confidence_prior: float = Field(0.0, ge=0)
    """The weight of each anchor's log detector confidence in the scores of both branches."""
    fusion: Literal["paper", "directed"] = "paper"
    """The paper's formula, or a sum of logits in which a pair counts only for its first anchor."""
    pair_weight: float = Field(0.6, ge=0, le=1, alias="lambda")
    """The pair branch's weight in the fused score. It affects only inference."""

    loss_pair: float = Field(1.0, ge=0)
    """The weight of L_pair."""
    loss_div: float = Field(1.0, ge=0)
    """The weight of L_div."""
    loss_cons: float = Field(1.0, ge=0)
    """The weight of L_cons."""
    loss_practice: float = Field(1.0, ge=0)
    """The weight of L_practice, on pseudo-queries."""
    loss_guide: float = Field(0.0, ge=0)
    """The weight of L_guide, the cross-entropy with the guide's answers to real sentences."""
    use_boxes: bool = False
    """Train on the true boxes of the rows that have one, with L_box. Otherwise no true box is read."""
    loss_box: float = Field(3.0, ge=0)
    """The weight of L_box."""
    word_dropout: float = Field(0.0, ge=0, lt=1)
    """The probability that training drops each token of a real sentence, to reduce overfitting."""
    contrast_negations: bool = True
    """Contrast real sentences with "not", "no" or "without", although their images often contain the negated object."""
    positive: Literal["soft", "hard", "guide"] = "soft"
    """L_una's pseudo-positive: all anchors by confidence; the best one (`hard`), as in RefCLIP; or by the `guide`."""
    contrast_fused: bool = False
    """L_una uses the score of `directed` fusion, so that real sentences train the relations too."""
    consistent_anchors: int = Field(1, ge=1)
    """The k of L_cons's TopK, which is at most K - 1."""
    consistency_temperature: float = Field(0.4, gt=0)
    """The softmax temperature of v_pair. At lower values, L_cons makes the unary branch override relations."""

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self
