"""`regex_reward` and `json_schema_reward`."""

import pytest
from datasets import Dataset

from tests.mock_teacher import MockTeacher
from trl_shaping.rewards import json_schema_reward, regex_reward
from trl_shaping.rewards.from_config import build_reward, check_data

PERSON = {"type": "object", "properties": {"age": {"type": "integer", "minimum": 0}}, "required": ["age"]}


def test_a_pattern_matches_the_whole_text_over_its_lines():
    texts = ["<think>a\nb</think>c", "So <think></think>", "<think>a"]
    assert regex_reward(completions=texts, pattern="<think>.*</think>.*") == [1, 0, 0]
    chats = [[{"role": "assistant", "content": text}] for text in ("12", "12 ", "x")]
    assert regex_reward(completions=chats, pattern=[r"\d+", r"\d+", None]) == [1, 0, None]


def test_a_reply_must_be_json_that_fits():
    good = ['{"age": 3}', ' <think>{"age": -1}</think>\n{"age": 3.0}\n']
    bad = [
        '{"age": -1}',
        "{}",
        'It is {"age": 3}',
        '{"age": 3, "b": NaN}',
        "",
        "[" * 100_000,
        f'{{"age": {"9" * 9999}}}',
    ]
    assert json_schema_reward(completions=good + bad, schema=PERSON) == [1] * len(good) + [0] * len(bad)


def test_a_schema_from_a_column_may_be_a_mapping_or_a_text():
    column = Dataset.from_dict({"schema": [PERSON, {"type": "array"}, None]})["schema"][:]  # which adds Nones
    assert json_schema_reward(completions=["[]"] * 3, schema=column) == [0, 1, None]
    assert json_schema_reward(completions=["null", "0"], schema=['{"const": null}'] * 2) == [1, 0]


def test_a_degenerate_completion_stalls_neither():
    metrics = {}
    logging = {"log_metric": metrics.__setitem__}
    texts = ["a" * 100 + "!"] * 50 + ["aa"]
    assert regex_reward(completions=texts, pattern="(a|aa)+", **logging) == [0] * 50 + [1]
    quoted = [f'"{text}"' for text in texts]
    assert json_schema_reward(completions=quoted, schema={"pattern": "^(a|aa)+$"}, **logging) == [0] * 50 + [1]
    assert metrics == {"regex/timeouts": 1, "json_schema/timeouts": 1}


def test_a_reference_is_never_fetched():
    with MockTeacher() as server:
        server.verify_request = lambda *args: pytest.fail("it connected")
        with pytest.raises(ValueError, match="is not inside it"):
            json_schema_reward(completions=["1"], schema={"$ref": server.url})
        server.shutdown()


@pytest.mark.parametrize(
    ("entry", "columns", "message"),
    [
        ({"name": "regex_reward", "pattern": "("}, {}, "no regular expression"),
        ({"name": "regex_reward"}, {}, "needs a column 'pattern'"),
        ({"name": "regex_reward"}, {"pattern": ["["]}, "no regular expression"),
        ({"name": "regex_reward", "pattern": "a"}, {"pattern": ["b"]}, "and so has the data"),
        ({"name": "json_schema_reward", "schema": {"type": "dict"}}, {}, "no JSON schema"),
        ({"name": "json_schema_reward"}, {"schema": ["{"]}, "no JSON schema"),
    ],
)
def test_a_mistake_is_found_before_training(entry, columns, message):
    with pytest.raises(ValueError, match=message):
        check_data(build_reward(entry), Dataset.from_dict({"prompt": ["q"]} | columns))
