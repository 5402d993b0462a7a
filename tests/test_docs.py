"""What the docs claim. test_as_a_user.py runs their examples, and `make docs` checks the site's links."""

import importlib
import inspect
import re

import pytest

from scripts import list_names
from trl_shaping import ShapedGRPOTrainer
from trl_shaping.methods.registry import BY_NAME
from trl_shaping.rewards import set_correctness_reward, think_answer_format_reward

from . import method_worker, tiny
from .manual import examples_of
from .processes import ROOT
from .release.interface import PACKAGES


class TestOwnMethod:
    @pytest.fixture
    def page(self):
        namespace = {"__name__": __name__}
        for example in examples_of(ROOT / "docs/own-method.md"):
            if re.search("^class ", example.text, re.MULTILINE):
                exec(f"import torch\n{example.text}", namespace)
        return namespace

    def test_maxrl_with_a_format_reward(self, page, build):
        texts = ["<think>so</think><answer>A</answer>", "<think>so</think><answer>B</answer>", "B", "B"]
        trainer = build(
            ShapedGRPOTrainer,
            rewards=[set_correctness_reward, think_answer_format_reward],
            settings={"max_steps": 1},
            train_dataset=tiny.prompts(2).add_column("answer", ["A", "C"]),
            methods=[page["MaxRLWithFormat"]()],
            rollout_func=tiny.scripted(texts),
        )
        trainer.train()
        expected = [-1.1, -1.1, -0.9, -0.1, -0.1, 0.1, 0.1, 3.1]  # the format reward is 1 or -1
        assert sorted(trainer._logs["advantages"]) == pytest.approx(expected)

    def test_the_count_bonus_survives_a_resume_and_ignores_evaluation(self, page, model, tmp_path):
        def counts(checkpoint=None, **settings):
            method_worker.build(model, tmp_path, [method := page["Curiosity"]()], **settings).train(checkpoint)
            return method.counts

        whole = counts(save_strategy="steps", save_steps=2)
        assert whole.total() == 36
        assert counts(tmp_path / "checkpoint-2", eval_strategy="steps", eval_steps=1) == whole


def test_the_table_of_methods_has_every_method():
    table = (ROOT / "docs/methods.md").read_text(encoding="utf-8").partition("\n## ")[0]
    starred = {
        name: (kind(keep=2) if name == "pods" else kind()).acts_on_level_groups for name, kind in BY_NAME.items()
    }
    assert {
        name: bool(re.search(rf"`{name}`(\]\(\S+\))?\*", table)) for name in BY_NAME if f"`{name}`" in table
    } == starred


def test_the_list_of_names_is_current():
    """Run `python scripts/list_names.py` to renew it."""
    assert (ROOT / "docs/reference/names.md").read_text(encoding="utf-8") == list_names.page()


@pytest.mark.parametrize("package", ["", *PACKAGES.split(), "experiments"])
def test_every_public_name_describes_its_own_arguments(package):
    module, missing = importlib.import_module(f"trl_shaping.{package}".rstrip(".")), []
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value) and hasattr(value, "__dataclass_fields__"):
            arguments = [
                argument for argument in vars(value).get("__annotations__", ()) if not argument.startswith("_")
            ]
        elif inspect.isclass(value):
            arguments = list(inspect.signature(value).parameters) if "__init__" in vars(value) else []
        else:
            arguments = list(inspect.signature(value).parameters) if inspect.isfunction(value) else []
        missing += [
            (name, argument)
            for argument in arguments
            if not re.search(rf"^ +\**{argument}:", value.__doc__, re.MULTILINE)
        ]
        assert not value.__doc__.startswith(f"{name}(")  # which is what `dataclass` writes for a class with none
    assert missing == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_links_outside_the_site_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
