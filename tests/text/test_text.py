import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from svcr import SvcrError
from svcr.padding import PAD
from svcr.runs.recipe import TextSettings
from svcr.text import glove
from svcr.text.kinds import classify_sentences
from svcr.text.sentences import find_subject_by_rule, find_subjects, tokenize
from svcr.text.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def default_vocabulary():
    return Vocabulary.from_source(TextSettings().word_vectors, [])


def tokenize_to_strings(vocabulary, sentence, **settings):
    tokens = tokenize([sentence], vocabulary, TextSettings(**settings)).sentences[0].tolist()
    return [vocabulary.tokenizer.id_to_token(token) for token in tokens if token != PAD]


def load_glove_text(text, sentences=("red",)):
    Path("glove.txt").write_bytes(text.encode())
    return Vocabulary.from_source("glove.txt", sentences)


@pytest.mark.parametrize("sentence", ["girafe on teh rihgt", "zebraaa#2", "größeres zebra"])
def test_typos_and_foreign_words_have_no_unknown_tokens(default_vocabulary, sentence):
    assert "[UNK]" not in tokenize_to_strings(default_vocabulary, sentence) and not default_vocabulary.find_unreadable(
        [sentence]
    )


@pytest.mark.parametrize(
    ("sentence", "cause"),
    [
        *((empty, "has no words") for empty in ["", " \t\n", "\u200b"]),
        ("ม้าลายตัวซ้าย", "Thai"),
        ("左边的人", "Chinese"),
        ("the man 左边", "Chinese"),
        ("зебра слева", "Cyrillic"),
        ("🦓!!", "mostly unknown"),
        ("the 🐶", "mostly unknown"),
        ("the ⬅ zebra", "arrow"),
        (b"caf\xe9".decode(errors="surrogateescape"), "UTF-8"),
    ],
    ids=ascii,
)
def test_unreadable_sentence_reports_reason(default_vocabulary, sentence, cause):
    assert cause in default_vocabulary.find_unreadable([sentence])[sentence]


def test_single_unknown_symbol_is_readable(default_vocabulary):
    assert tokenize_to_strings(default_vocabulary, "zebra 🦓") == [
        "zebra",
        "[UNK]",
    ] and not default_vocabulary.find_unreadable(["zebra 🦓"])


def test_long_sentence_is_truncated_to_max_tokens(default_vocabulary):
    assert tokenize_to_strings(default_vocabulary, " " * 999 + "Left " + "zebra " * 50_000, max_tokens=3) == [
        "left",
        "zebra",
        "zebra",
    ]


def test_duplicate_sentences_get_matching_subjects(default_vocabulary):
    texts = ["dog on a bed", "cat", "dog in a car", "cat"]
    tokens = tokenize(texts, default_vocabulary, TextSettings())
    assert torch.equal(tokens.sentences, default_vocabulary.encode(texts, 4)[0])
    assert torch.equal(tokens.subjects, default_vocabulary.encode(["dog", "cat", "dog", "cat"], 4)[0])


def test_find_loads_and_validates_model_directory(default_vocabulary):
    default_vocabulary.save(Path("model"))
    save_file(
        {"embeddings.word_embeddings.weight": default_vocabulary.vectors[:, :4].contiguous()}, "model/model.safetensors"
    )
    assert torch.equal(Vocabulary.from_source("model", []).vectors, default_vocabulary.vectors[:, :4])
    shutil.copytree("model", "short")
    save_file({"word_embeddings.weight": torch.zeros(3, 4)}, "short/model.safetensors")
    Path("model/tokenizer.json").write_text("{")
    for source in ("model", "short", "/no/such/glove.txt"):
        with pytest.raises(SvcrError, match=f"No word vectors could be loaded from word_vectors='{source}'"):
            Vocabulary.from_source(source, [])


@pytest.mark.parametrize(
    "text",
    [
        "red 1 2\ncar 3 4\n",
        "\ufeffred\t1\t2\r\n\r\ncar 3e0  4.0 \r\n",
        "2 2\nred 1 2\ncar 3 4",  # word2vec's and fastText's header
        "red 1 2\n. . . 7 7\nRed 8 8\n\x85 9 9\n\xa0 9 9\ncar 3 4\nred 5 5",  # irregular entries of the published files
    ],
)
def test_glove_format_variants_are_parsed(text):
    vocabulary = load_glove_text(text)
    assert vocabulary.vectors[vocabulary.encode(["Red car"], 2)[0][0]].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("line", ["car 3", "car 3 4 5", "car 3,5 4", "car nan 4", "car 1e6 4"])
def test_malformed_glove_line_error_has_line_number(line):
    with pytest.raises(SvcrError, match="line 2: expected a word and 2 numbers"):
        load_glove_text(f"red 1 2\n{line}")


def test_glove_loads_common_and_used_words_and_splits_others(monkeypatch):
    monkeypatch.setattr(glove, "MAX_COMMON_WORDS", 2)
    vocabulary = load_glove_text("red 1 2\nd 3 4\nrare 5 6\ncafé 7 8\n斑马 9 0", ["Cafe\u0301", "斑马"])
    vocabulary.save(Path("saved"))
    assert tokenize_to_strings(Vocabulary.load(Path("saved")), "redd café 斑马 rare") == [
        "red",
        "d",
        "café",
        "斑马",
        "[UNK]",
    ]


@pytest.mark.parametrize(
    ("sentence", "subject"),
    [
        ("left zebra behind the tree", "left zebra"),
        ("second from left zebra", "second from left zebra"),
        ("A man, Wearing red", "A man"),
        ("standing woman in blue", "standing woman"),
        ("on the left", "on the left"),
    ],
)
def test_subject_rule_splits_at_first_boundary_after_noun(sentence, subject):
    assert find_subject_by_rule(sentence) == subject


def test_spacy_subject_is_first_noun_chunk_or_whole_sentence(tmp_path, default_vocabulary):
    spacy = pytest.importorskip("spacy")
    pipeline = spacy.blank("en")
    pipeline.to_disk(tmp_path / "blank")
    ruler = pipeline.add_pipe("attribute_ruler")
    ruler.add([[{}]], {"POS": "X", "DEP": "dep"})
    ruler.add([[{"LOWER": {"IN": ["zebra", "tree"]}}]], {"POS": "NOUN", "DEP": "ROOT"})
    pipeline.to_disk(tmp_path / "nouns")

    texts = ["leftish zebra by a tree", "far left"]
    chunker = f"spacy:{tmp_path}/nouns"
    assert find_subjects(texts, chunker) == [("leftish ", "zebra"), ("", "far left")]
    pooled, alone = (
        tokenize(texts, default_vocabulary, TextSettings(subject=chunker, subject_encoding=encoding))
        for encoding in ("pooled", "alone")
    )
    zebra = default_vocabulary.tokenizer.token_to_id("zebra")
    assert torch.equal(pooled.subjects[0], pooled.sentences[0].where(pooled.sentences[0] == zebra, PAD))
    assert torch.equal(pooled.subjects[1], pooled.sentences[1])
    assert alone.subjects[0, :2].tolist() == [zebra, PAD]
    for name, message in {"blank": "gives no noun chunks", "absent": "cannot be loaded"}.items():
        with pytest.raises(SvcrError, match=rf"(?s){message}.*subject=rule"):
            find_subjects(["left zebra"], f"spacy:{tmp_path / name}")


def test_classify_sentences_matches_whole_words():
    kinds = classify_sentences(pd.Series(["Red car left of the bus", "bright notebook"]))
    assert list(kinds.columns[kinds.iloc[0]]) == ["position", "colour", "relation", "6-10 words"]
    assert list(kinds.columns[kinds.iloc[1]]) == ["1-2 words"]
