import copy
import json
import pickle
import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from trl_shaping._utils.plain import as_plain
from trl_shaping._utils.secrets import changed_settings, hidden_in_pickles, without_secrets

SECRET = "s3cr3t-value"


@pytest.mark.parametrize(
    "settings",
    [
        {"hub_token": SECRET},
        {"model_init_kwargs": {"use_auth_token": SECRET}},
        {"reward_funcs": [{"name": "judge", "openaiApiKey": SECRET, "headers": {"X-Api-Key": SECRET}}]},
        {"reward_funcs": [f"{{name: judge, api_key: {SECRET}}}"]},
        {"vllm_kwargs": f'{{"hf_token": "{SECRET}"}}'},
        {"headers": {"Authorization": f"Bearer {SECRET}"}},
        {"base_url": f"https://me:{SECRET}@example.org/v1"},
        {"base_url": f"https://{SECRET}@example.org/v1"},
        {"teacher": f"https://me:a/b@{SECRET}@example.org:8000/v1"},
        {"reward_funcs": [f"{{name: judge, base_url: 'https://example.org/v1?subscription-key={SECRET}', seed: 1}}"]},
        {"base_url": f"https://example.org/v1?key={SECRET}&v=1"},
    ],
    ids=str,
)
def test_a_secret_is_neither_stored_nor_pickled_but_still_works(settings):
    stored = without_secrets(settings)
    assert SECRET not in str(stored)
    assert without_secrets(stored) == stored
    with hidden_in_pickles(args := SimpleNamespace(**settings)):
        assert vars(args) == vars(copy.deepcopy(args)) == settings
        assert SECRET.encode() not in pickle.dumps(args)
        assert vars(pickle.loads(pickle.dumps(args))).keys() == settings.keys()
    assert vars(pickle.loads(pickle.dumps(args))) == settings
    assert without_secrets(json.loads(json.dumps(settings).replace(SECRET, "rotated"))) == stored


def test_other_settings_stay():
    settings = {"eos_token": "</s>", "api_key_env": "KEY", "max_tokens": 5, "hub_token": None, "answer_key": "A"}
    settings |= {"base_url": "http://127.0.0.1:8000/v1", "template": "{question}\nAnswer:"}
    assert without_secrets(settings) == settings


def test_any_variable_is_hidden_but_a_change_shows_unless_it_is_a_known_secret():
    one, two = (without_secrets({"env": {"PW": value, "HF_TOKEN": value}})["env"] for value in (SECRET, "other"))
    assert SECRET not in str(one)
    assert (one["PW"] == two["PW"], one["HF_TOKEN"] == two["HF_TOKEN"]) == (False, True)


def ending_with(token):
    return lambda text: text.endswith(token)


@pytest.mark.parametrize(
    "settings_with",
    [
        lambda value: {"reward_funcs": [{"name": "ends", "end_token": value}]},
        lambda value: {"reward_funcs": [f"{{name: ends, end_token: {value}}}"]},
        lambda value: {"base_url": f"https://example.org/v1?api-version={value}&empty="},
        lambda value: {"method": {"name": "guess", "secret": value}},
        lambda value: {"reward_funcs": {"name": "ends", "token": value}},
        lambda value: {"reward_funcs": partial(print, value)},
        lambda value: {"reward_funcs": ending_with(value)},
        lambda value: {"method": {"words": {value, "x"}}},
        lambda value: {"method": {"pattern": re.compile(value)}},
        lambda value: {"method": {"weights": np.array(list(value.encode()))}},
    ],
)
def test_a_setting_that_can_change_the_result_shows_its_change(settings_with):
    one, again, two = (without_secrets(as_plain(settings_with(value))) for value in ("w3w3", "w3w3", "w4w4"))
    assert (changed_settings(one, again), changed_settings(one, two)) == ([], list(one))
    assert without_secrets(one) == one


def test_what_an_older_release_stored_without_checksums_is_unchanged():
    stored = {"reward_funcs": [{"end_token": "[hidden]"}, {"name": "builtins.print"}]}
    wanted = without_secrets(as_plain({"reward_funcs": [{"end_token": "w3"}, partial(print, 1)]}))
    assert (stored == wanted, changed_settings(stored, wanted)) == (False, [])


def test_a_url_that_an_older_release_stored_is_unchanged():
    stored = without_secrets({"base_url": "https://me:[hidden]@example.org/v1?key=[hidden]&v=1"})
    assert stored == without_secrets({"base_url": f"https://me:{SECRET}@example.org/v1?key={SECRET}&v=1"})
