"""Sequence packing for CPUs: short sentences share a row, and the LSTM skips padding.

A *slot* is one position of a row, and holds a token or padding.
"""

from collections import deque
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from svcr.padding import PAD

MIN_ROW_LENGTH = 32
STEP_SIZE_MULTIPLE = 16  # oneDNN compiles a kernel for each new shape, which costs more than a few padding rows


class RowLayout(NamedTuple):
    """The assignment of tokens to the slots of (rows, length) tensors."""

    token_indices: Tensor  # (rows, length) each slot's index in the flattened sentences
    same_sentence: Tensor  # (rows, length, length) True between tokens of one sentence, and between padding slots
    start_indices: Tensor  # (sentences,) each sentence's first index in the flattened rows

    def pack(self, values: Tensor) -> Tensor:
        """Rearrange (sentences, length) `values` as (rows, length). Padding slots get arbitrary values."""
        return values.flatten()[self.token_indices]

    def sum_per_sentence(self, weights: Tensor, values: Tensor) -> Tensor:
        """Return (n, sentences, d) weighted sums of the (rows, length, d) `values`.

        `weights` is (n, rows, length, length), and is zero outside `same_sentence`.
        """
        return (weights @ values).flatten(1, 2).index_select(1, self.start_indices)


class StepLayout(NamedTuple):
    """The same tokens in time-major order. Within a time step, sentences are in order of descending length."""

    step_sizes: list[int]  # the number of sentences at each time step, rounded up to `STEP_SIZE_MULTIPLE`
    input_indices: Tensor  # for each time-major index, the token's index in the flattened rows
    output_indices: Tensor  # the inverse mapping


def find_unique_rows(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first index of each distinct row, and the inverse indices. `unique(dim=0)` is many times slower."""
    token_ids = tokens.contiguous().numpy()
    row_bytes = token_ids.view(f"V{token_ids[0].nbytes}")[:, 0]
    _, first_indices, inverse_indices = np.unique(row_bytes, return_index=True, return_inverse=True)
    return torch.from_numpy(first_indices), torch.from_numpy(inverse_indices)


def build_padded_layout(tokens: Tensor) -> RowLayout:
    """Return the layout in which each sentence of the (sentences, length) `tokens` has its own row."""
    is_token = tokens != PAD
    token_indices = torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)
    return RowLayout(token_indices, is_token[:, :, None] == is_token[:, None], token_indices[:, 0])


def build_packed_layout(tokens: Tensor) -> tuple[RowLayout, StepLayout]:
    """Return layouts of the (sentences, length) CPU `tokens`: shared rows for attention, and steps for the LSTM."""
    token_ids = tokens.numpy()
    lengths = (token_ids != PAD).sum(1)
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    row_length = max(MIN_ROW_LENGTH, lengths.max())
    start_indices, length_ranks = np.zeros((2, len(token_ids)), np.int64)
    start_indices[order], row_count = _assign_rows(lengths[order].tolist(), row_length)
    length_ranks[order] = np.arange(len(order))

    # `sentence_indices`, `positions`, `slot_indices` and `time_major_indices` have one entry per token.
    sentence_indices, positions = np.nonzero(token_ids != PAD)
    step_sizes = -(-np.bincount(positions, minlength=1).clip(min=1) // STEP_SIZE_MULTIPLE) * STEP_SIZE_MULTIPLE
    slot_indices = start_indices[sentence_indices] + positions
    time_major_indices = (step_sizes.cumsum() - step_sizes)[positions] + length_ranks[sentence_indices]

    token_indices = np.zeros((row_count, row_length), np.int64)
    token_indices.flat[slot_indices] = sentence_indices * token_ids.shape[1] + positions
    slot_sentences = np.full((row_count, row_length), -1)
    slot_sentences.flat[slot_indices] = sentence_indices
    same_sentence = slot_sentences[:, :, None] == slot_sentences[:, None]
    row_layout = RowLayout(*map(torch.from_numpy, (token_indices, same_sentence, start_indices)))

    input_indices = np.zeros(step_sizes.sum(), np.int64)
    input_indices[time_major_indices] = slot_indices
    output_indices = np.zeros(token_indices.size, np.int64)
    output_indices[slot_indices] = time_major_indices
    step_layout = StepLayout(step_sizes.tolist(), torch.from_numpy(input_indices), torch.from_numpy(output_indices))
    return row_layout, step_layout


def _assign_rows(lengths: list[int], row_length: int) -> tuple[list[int], int]:
    """Return each sentence's start index in the flattened rows, and the row count, for descending `lengths`.

    Each row takes the longest remaining sentence while that fits, and then the shortest.
    """
    pending = deque(range(len(lengths)))
    start_indices = [0] * len(lengths)
    next_index, row_count = 0, 1
    while pending:
        free_slots = row_count * row_length - next_index
        if lengths[pending[-1]] > free_slots:
            next_index = row_count * row_length
            row_count += 1
            continue
        sentence_index = pending.popleft() if lengths[pending[0]] <= free_slots else pending.pop()
        start_indices[sentence_index] = next_index
        next_index += lengths[sentence_index]
    return start_indices, row_count


def run_packed_lstm(lstm: nn.LSTM, words: Tensor, layout: StepLayout) -> Tensor:
    """Return `lstm`'s (rows, length, d) states over each sentence in the packed (rows, length, width) `words`."""
    input_weight, state_weight, input_bias, state_bias = lstm.parameters()
    inputs = linear(words.flatten(0, 1).index_select(0, layout.input_indices), input_weight, input_bias + state_bias)
    states = _LstmRecurrence.apply(inputs, state_weight.to(inputs.dtype), layout.step_sizes)
    return states.index_select(0, layout.output_indices).unflatten(0, words.shape[:2])


class _LstmRecurrence(torch.autograd.Function):
    """The LSTM recurrence on time-major `inputs`, in which step t has `step_sizes[t]` rows. Gates and cells are fp32.

    i, f, o = sigmoid(gates)        c_t = f * c_(t-1) + i * tanh(g)        h_t = o * tanh(c_t)
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, step_sizes: list[int]) -> Tensor:
        gates = inputs.to(torch.float32, copy=True)
        i, f, g, o = gates.chunk(4, dim=1)
        c, h, tanh_c = gates.new_empty(3, *i.shape)
        for current, previous in _list_step_slices(step_sizes):
            if previous:
                gates[current].add_(linear(h[previous].to(weight.dtype), weight))
            g[current].mul_(2)
            gates[current].sigmoid_()
            g[current].mul_(2).sub_(1)  # tanh(x) = 2 sigmoid(2x) - 1, so one sigmoid computes all four gates
            torch.mul(i[current], g[current], out=c[current])
            if previous:
                c[current].addcmul_(f[current], c[previous])
            torch.mul(o[current], torch.tanh(c[current], out=tanh_c[current]), out=h[current])
        ctx.save_for_backward(gates, c, tanh_c, h, weight)
        ctx.step_sizes = step_sizes
        return h

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gates, c, tanh_c, h, weight = ctx.saved_tensors
        i, f, g, o = gates.chunk(4, dim=1)
        step_slices = _list_step_slices(ctx.step_sizes)
        first_size = ctx.step_sizes[0]
        previous_ranges = (torch.arange(previous.start, previous.stop) for _, previous in step_slices[1:])
        previous_indices = torch.cat([torch.arange(0), *previous_ranges])

        # The factors that don't depend on later steps: each gate's derivative, and dh/dc.
        d_gates = torch.addcmul(gates, gates, gates, value=-1)
        d_i, d_f, d_g, d_o = d_gates.chunk(4, dim=1)
        d_i.mul_(g)
        d_f[:first_size].zero_()
        d_f[first_size:].mul_(c.index_select(0, previous_indices))
        torch.addcmul(i, i * g, g, value=-1, out=d_g)
        d_o.mul_(tanh_c)
        d_c = torch.addcmul(o, h, tanh_c, value=-1)
        d_h = grad.clone()

        d_cell_gates = d_gates.unflatten(1, (4, -1))[:, :3]  # i, f and g affect h only through c
        d_inputs = torch.empty_like(gates, dtype=weight.dtype)
        d_c_from_next = d_c[:0]
        for current, previous in reversed(step_slices):
            d_c[current].mul_(d_h[current])[: len(d_c_from_next)].add_(d_c_from_next)
            d_cell_gates[current].mul_(d_c[current, None])
            d_o[current].mul_(d_h[current])
            d_inputs[current] = d_gates[current]
            if previous:
                d_c_from_next = d_c[current] * f[current]
                d_h[previous].add_(linear(d_inputs[current], weight.T))
        d_weight = linear(d_inputs[first_size:].T, h.index_select(0, previous_indices).to(weight.dtype).T)
        return d_inputs, d_weight, None


def _list_step_slices(step_sizes: list[int]) -> list[tuple[slice, Any]]:
    """Return each step's rows, and the same sentences' rows at the previous step, which are None for the first."""
    current = [slice(*bounds) for bounds in pairwise(accumulate(step_sizes, initial=0))]
    previous = [slice(rows.start, rows.start + size) for rows, size in zip(current, step_sizes[1:], strict=False)]
    return list(zip(current, [None, *previous], strict=True))
