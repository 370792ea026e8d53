"""A conversation tokenized turn by turn, against the whole of it tokenized at once."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.utils import load_tokenizer
from tokenizers import AddedToken, Tokenizer

from anvil_mlx.chat import tokenizing
from anvil_mlx.native.vocabulary import Vocabulary
from anvil_mlx.tools.evaluation import default_text

CONTROLS = ["<|im_start|>", "<|im_end|>", "<greedy>"]
PIECES = st.sampled_from([*CONTROLS, " ", "\n", "\n\n", "user", " the", "ré", "<|im_", "1"])


@pytest.fixture(scope="module")
def encode(smollm):
    tokenizer = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken("<greedy>", lstrip=True)])
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


@given(st.lists(st.tuples(st.integers(0, 30), st.lists(PIECES, max_size=12)), max_size=8))
def test_edits_and_additions_give_the_same_tokens(encode, changes):
    growing, text = tokenizing.GrowingText(encode, CONTROLS), "long " * 830
    for dropped, added in changes:
        text = text[: len(text) - dropped] + "".join(added)
        assert growing.tokenize(text) == encode(text)


def test_earlier_turns_are_not_tokenized_again(encode):
    seen = []
    growing = tokenizing.GrowingText(lambda text: seen.append(text) or encode(text), CONTROLS)
    first = f"<|im_start|>user\n{'word ' * 2000}<|im_end|>\n<|im_start|>assistant\n"
    growing.tokenize(first)
    seen.clear()
    growing.tokenize(f"{first}Yes.<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n")
    assert sum(map(len, seen)) < 100


@pytest.mark.parametrize("control", [True, False])
def test_a_long_text_gets_the_tokens_that_transformers_gives(smollm, control):
    tokenizer, text = load_tokenizer(smollm), "<|im_start|>Ünï 語\n\n" + default_text()
    expected = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=not control)
    vocabulary = Vocabulary(tokenizer, len(tokenizer))
    tokenizer.encode("a", truncation=True, max_length=5, split_special_tokens=control)
    assert vocabulary.encode(text, control) == expected
