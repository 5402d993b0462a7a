"""The rules that hold for every published method."""

import ast
import inspect

import pytest
import torch

import trl_shaping.functional
import trl_shaping.methods
from trl_shaping.methods import Groups, apply_methods, build_method

from .cases import ENTRIES, with_signals

pytestmark = pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
SIZE = 6


def rewards(count=200, size=SIZE):
    """With many ties, negative rewards and some level groups."""
    values = torch.randint(-2, 3, (count, size), generator=torch.Generator().manual_seed(1)).float()
    values[::7] = values[::7, :1].clone()
    return values


def run(entry, fields):
    return apply_methods([entry], Groups(**fields))


def columns(fields, chosen):
    """The fields with these rollouts of each group."""
    taken = {name: values[:, chosen] for name, values in fields.items() if torch.is_tensor(values)}
    return fields | taken | {"texts": [[texts[i] for i in chosen] for texts in fields["texts"]]}


def test_an_unscored_rollout_gets_0_and_changes_nothing(entry):
    values = rewards()
    values[:, 2] = torch.nan
    fields, others = with_signals(values), [0, 1, 3, 4, 5]
    fields["lengths"][:, 2] *= entry["name"] != "live_tokens"  # its tokens are in the loss's denominator
    result = run(entry, fields)
    assert (result[:, 2] == 0).all()
    assert result.abs().max() > 0.5
    torch.testing.assert_close(result[:, others], run(entry, columns(fields, others)))


def test_the_order_of_rollouts_does_not_matter(entry):
    fields, order = with_signals(rewards()), [3, 0, 5, 1, 4, 2]
    torch.testing.assert_close(run(entry, columns(fields, order)), run(entry, fields)[:, order])


@pytest.mark.filterwarnings("ignore:Every reward function returned None")
@pytest.mark.parametrize("values", [[[1.0], [0], [-1]], [[1, torch.nan], [torch.nan, -1]], [[torch.nan] * 2]])
def test_a_group_with_fewer_than_two_rewards_gets_0(entry, values):
    assert (run(entry, with_signals(torch.tensor(values))) == 0).all()


@pytest.mark.filterwarnings("ignore:A reward is above")
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-7, 0), (1e6, 0), (1, -100)])
def test_advantages_are_bounded_and_favour_the_right_rollouts(entry, scale, shift):
    fields = with_signals(rewards())
    result = run(entry, fields | {"rewards": fields["rewards"] * scale + shift})
    assert result.abs().max() <= SIZE
    right = fields["correct"] == 1
    lead = result.where(right, torch.nan).nanmean(1) - result.where(~right, torch.nan).nanmean(1)
    has_a_fixed_scale = entry["name"] in ("unlikeliness", "ngrpo")
    if scale >= 1 and entry["name"] != "majority_vote" and not (shift and has_a_fixed_scale):
        assert lead.nanmean() > 0.3


def test_a_level_group_has_a_signal_only_if_the_method_says_so(entry):
    method, level = build_method(entry), torch.tensor([[1.0] * SIZE, [0] * SIZE] * 20)
    live = method.live_groups(Groups(**with_signals(level)), torch.zeros(len(level), dtype=torch.bool))
    assert live.any() == method.acts_on_level_groups
    if entry["name"] != "zvp":  # it acts later, on the tokens
        assert torch.equal((run(method, with_signals(level)) != 0).any(1), live)


def test_it_uses_only_the_public_interface(entry):
    tree = ast.parse(inspect.getsource(inspect.getmodule(type(build_method(entry)))))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.level]
    names = {alias.name for node in imports if node.module != "_utils.errors" for alias in node.names}
    assert names <= {*trl_shaping.methods.__all__, *trl_shaping.functional.__all__}
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr[:2] != "__"]
    assert {ast.unparse(node.value) for node in attributes if node.attr.startswith("_")} <= {"self"}
