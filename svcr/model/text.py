"""The text encoder: frozen word vectors, an LSTM, self-attention, and attention pooling."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from svcr.model.layers import apply_dropout, build_mlp, disable_autocast, standardize
from svcr.model.packing import RowLayout, build_packed_layout, build_padded_layout, find_unique_rows, run_packed_lstm
from svcr.model.settings import ModelSettings
from svcr.padding import ABSENT, PAD

SENTENCE_BATCH_SIZE = 512


class SelfAttention(nn.Module):
    """A post-norm transformer layer."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.heads, self.dropout = settings.heads, settings.dropout
        self.qkv = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.feed_forward = build_mlp(width, 4 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, attention_bias: Tensor) -> Tensor:
        """Transform `x` (rows, length, d). `attention_bias` (rows, length, length) is `ABSENT` across sentences."""
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).contiguous()
        # On rows this short, fused attention's backward pass is many times slower.
        attention = attention_bias[:, None].add(q @ k.mT, alpha=q.shape[-1] ** -0.5).softmax(-1)
        attended = (attention @ v).transpose(1, 2).flatten(2)
        x = self.norm1(x + apply_dropout(self.merge(attended), self.dropout, self.training))
        return self.norm2(x + apply_dropout(self.feed_forward(x), self.dropout, self.training))


class WordSum(nn.Module):
    """A sum of projected word vectors. A gate on each word's context can suppress "banana" in "man with a banana"."""

    def __init__(self, word_width: int, width: int) -> None:
        super().__init__()
        self.meaning = nn.Linear(word_width, width, bias=False)
        self.gate = nn.Linear(width, width)

    def forward(self, words: Tensor, context: Tensor, layout: RowLayout, pooling_masks: Tensor) -> Tensor:
        """Return (n, sentences, d): the sum under each of n masks, divided by the square root of its token count."""
        gated_words = self.meaning(words) * (1 + self.gate(standardize(context)))
        weights = pooling_masks / pooling_masks.sum(-1, keepdim=True).clamp(min=1).sqrt()
        return layout.sum_per_sentence(weights, gated_words)


class TextEncoder(nn.Module):
    """Computes s and s_c, by pooling the same token states over the sentence and over its subject chunk.

    x = SelfAttention(LSTM(word_vectors[tokens]))
    s, s_c = Linear(sum_t softmax_t(w . x_t) x_t), for t in the sentence or the chunk
    """

    word_vectors: Tensor

    def __init__(self, settings: ModelSettings, word_vectors: Tensor) -> None:
        super().__init__()
        self.register_buffer("word_vectors", word_vectors, persistent=False)
        self.lstm = nn.LSTM(word_vectors.shape[1], settings.width, batch_first=True)
        self.layers = nn.ModuleList(SelfAttention(settings) for _ in range(settings.attention_layers))
        self.pool = nn.Linear(settings.width, 1, bias=False)
        self.project = nn.Linear(settings.width, settings.width)
        self.word_noise = settings.word_noise
        self.word_sum = WordSum(word_vectors.shape[1], settings.width) if settings.word_sum else None

    def forward(self, tokens: Tensor, *span_masks: Tensor) -> Tensor:
        """Encode each sentence, and each span of it, in one pass over its tokens.

        Args:
            tokens: (sentences, length) token ids, padded with `PAD`.
            *span_masks: (sentences, length) boolean masks on `tokens`.

        Returns:
            (1 + spans, sentences, d), with the whole sentences first. An empty sentence or span gets arbitrary values.
        """
        # A CPU's time is proportional to the token count. On a GPU padding is cheap, and changes of shape are not.
        encode = self.encode_packed if tokens.is_cpu else self.encode_padded
        inputs = [tokens, *span_masks]
        inverse_indices: Tensor | slice = slice(None)
        if tokens.is_cpu and not self.training:  # in training, duplicate sentences need independent noise
            unique_indices, inverse_indices = find_unique_rows(torch.cat(inputs, 1))
            inputs = [values[unique_indices] for values in inputs]
        batches = zip(*(values.split(SENTENCE_BATCH_SIZE) for values in inputs), strict=True)
        return torch.cat([encode(*batch) for batch in batches], 1)[:, inverse_indices]

    def encode_packed(self, tokens: Tensor, *span_masks: Tensor) -> Tensor:
        """Compute `forward` with several sentences per row, for CPUs."""
        row_layout, step_layout = build_packed_layout(tokens)
        words = self._embed_tokens(row_layout.pack(tokens))
        return self._attend_and_pool(words, run_packed_lstm(self.lstm, words, step_layout), row_layout, span_masks)

    def encode_padded(self, tokens: Tensor, *span_masks: Tensor) -> Tensor:
        """Compute `forward` with one padded sentence per row, for GPUs."""
        words = self._embed_tokens(tokens)
        with disable_autocast(words):  # autocast could give cuDNN's LSTM fp16 instead of bf16
            states, _ = self.lstm(words)
        return self._attend_and_pool(words, states, build_padded_layout(tokens), span_masks)

    def _embed_tokens(self, tokens: Tensor) -> Tensor:
        words = standardize(embedding(tokens.clamp(min=0), self.word_vectors))
        if self.training and self.word_noise:
            words = words.add(torch.randn_like(words), alpha=self.word_noise)
        return words

    def _attend_and_pool(self, words: Tensor, x: Tensor, layout: RowLayout, span_masks: Sequence[Tensor]) -> Tensor:
        attention_bias = ABSENT * ~layout.same_sentence
        for layer in self.layers:
            x = layer(x, attention_bias)
        # (1 + spans, rows, length, length): the tokens that each slot pools
        pooling_masks = torch.stack(
            [layout.same_sentence, *(layout.same_sentence & layout.pack(mask)[:, None] for mask in span_masks)]
        )
        weights = (ABSENT * ~pooling_masks + self.pool(x).mT).softmax(-1)
        pooled = self.project(layout.sum_per_sentence(weights, x)).float()
        return pooled if self.word_sum is None else pooled + self.word_sum(words, x, layout, pooling_masks)


def drop_words(sentences: Tensor, subjects: Tensor, probability: float) -> tuple[Tensor, Tensor]:
    """Remove the same random positions from both (sentences, length) tensors, and left-align the remaining tokens.

    Each sentence keeps at least one token.
    """
    keep_mask = (sentences != PAD) & (torch.rand(sentences.shape, device=sentences.device) >= probability)
    keep_mask[:, 0] |= ~keep_mask.any(1)
    order = keep_mask.byte().argsort(dim=1, descending=True, stable=True)
    return sentences.where(keep_mask, PAD).gather(1, order), subjects.where(keep_mask, PAD).gather(1, order)
