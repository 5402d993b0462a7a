import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trl_shaping.embeddings import SentenceEmbedder

from . import tiny


def encoded_by(embedder, texts):
    """What the model is given for the texts."""
    model, seen = embedder.model, []
    encode = model.encode
    model.encode = lambda windows, **kwargs: seen.extend(windows) or encode(windows, **kwargs)
    try:
        assert embedder(texts).isfinite().all()
    finally:
        del model.encode
    return seen


@pytest.fixture(scope="module")
def embed(embedder):
    return SentenceEmbedder(embedder)


def test_a_short_text_gets_the_models_own_vector(embed):
    texts = ["one", "", "two words"]
    torch.testing.assert_close(embed(texts), embed.model.encode(texts, convert_to_tensor=True))


def test_a_repeated_text_is_embedded_once(embed):
    assert encoded_by(embed, ["a", "b", "a"]) == ["a", "b"]


@given(text=st.text("ab .中\n", min_size=1, max_size=400))
def test_windows_cover_the_text_and_fit_the_model(embed, text):
    windows = encoded_by(embed, [text])
    assert "".join(windows) == text
    assert max(map(len, embed.model.tokenizer(windows)["input_ids"])) <= tiny.EMBEDDER_WINDOW


def test_a_long_text_is_the_mean_of_its_windows_at_their_length(embed):
    halves = ["abcd " * 5, "wxyz " * 5]
    parts = embed(halves)
    expected = parts.mean(0) / parts.mean(0).norm() * parts.norm(dim=1).mean()
    torch.testing.assert_close(embed(["".join(halves)])[0], expected)


def test_loading_leaves_the_random_state_alone(embedder):
    state = torch.get_rng_state()
    SentenceEmbedder(embedder)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(ValueError, match="Cannot load the embedding model"):
        SentenceEmbedder(str(tmp_path / "missing"))
