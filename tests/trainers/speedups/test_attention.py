"""What a packed pass asks of a GPU, counted on the CPU."""

import inspect
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import varlen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask

from tests import stand_in_varlen, tiny
from trl_shaping import ShapedGRPOTrainer
from trl_shaping.trainers.speedups.flat_row import FlatRow, PaddedBatch, is_worth_packing
from trl_shaping.trainers.speedups.routing import attending_along

pytestmark = pytest.mark.slow


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.append(function.__name__)
        sizes = (leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.largest = max([self.largest, *sizes])
        return result


@pytest.fixture(params=[None, 100], ids=["full", "window"])
def packed_pass(request, tmp_path):
    """The operations of a pass over groups of four, and those from its first layer on."""
    model = AutoModel.from_pretrained(tiny.save_policy(tmp_path, "mistral", sliding_window=request.param))

    def packed_pass(lengths):
        ids = torch.randint(100, (len(lengths), 50 + max(lengths)))
        ids[:, :50] = torch.arange(len(lengths))[:, None] // 4
        mask = (torch.arange(ids.size(1)) < 50 + torch.tensor(lengths)[:, None]).long()
        row, seen, start = FlatRow(PaddedBatch(ids, mask, max(lengths)), 1), Operations(), []
        inputs = {name: row.model_inputs()[name] for name in ("input_ids", "attention_mask", "position_ids")}
        hook = model.layers[0].register_forward_pre_hook(lambda *_: start.append(len(seen.names)))
        with hook, seen, attending_along(row.paths, model.config):
            model(**inputs, use_cache=False)
        return seen, seen.names[start[0] :]

    return packed_pass


def test_a_layer_makes_few_kernel_calls_and_reads_nothing_back(packed_pass):
    _, in_layers = packed_pass(list(range(1, 640, 10)))
    assert 2 < sum("scaled_dot_product" in name for name in in_layers) <= 2 * 8
    assert not [name for name in in_layers if name.startswith(("_local_scalar", "nonzero", "is_nonzero", "lift_fresh"))]


def test_the_largest_tensor_grows_linearly_with_the_completions(packed_pass):
    short, long = (packed_pass([length, length // 2, 20, 9])[0].largest for length in (2000, 4000))
    assert long < 2.1 * short


@pytest.mark.parametrize(
    ("mask", "expected"),
    [([0, 1, 1, 0], True), ([1, 1, 1, 1], False), ([1, 0, 1, 1], False), ([1, 1, 0, 1], False), ([1, 1, 0, 0], False)],
)
def test_only_trls_layout_with_something_to_save_is_packed(mask, expected):
    assert is_worth_packing(PaddedBatch(torch.tensor([[5, 6, 7, 8]]), torch.tensor([mask]), 2)) == expected


UNEVEN = ["".join(random.Random(size).choices("abcxyz", k=size)) for size in (0, 300, 3, 40, 41, 130, 20, 15)]


class TestVarlen:
    def test_the_stand_in_has_torchs_parameters(self):
        ours, real = (inspect.signature(f).parameters for f in (stand_in_varlen.varlen_attn, varlen.varlen_attn))
        assert list(ours)[:7] == list(real)[:7]
        assert [real[name].default for name in ours] == [parameter.default for parameter in ours.values()]

    @pytest.mark.parametrize(
        ("architecture", "settings"),
        [
            ("llama", {}),
            ("mistral", {"sliding_window": 5, "num_key_value_heads": 1}),
            ("gemma3_text", {"sliding_window": 5, "query_pre_attn_scalar": 3}),
            ("gemma4_text", tiny.GEMMA_4),
        ],
    )
    def test_one_call_a_layer_gives_stocks_update(self, compare, monkeypatch, tmp_path, caplog, architecture, settings):
        calls = []
        stand_in_varlen.install(monkeypatch, lambda *a, **k: calls.append(a) or stand_in_varlen.varlen_attn(*a, **k))
        policy = tiny.save_policy(tmp_path / "model", architecture, **settings)
        ours, _ = compare({"max_steps": 1, "temperature": 5.0}, policy=policy, rollout_func=tiny.scripted(UNEVEN))
        # The check makes one pass, and checkpointing runs each of the others twice.
        assert len(calls) == settings.get("num_hidden_layers", 2) * (2 * ours["packed"] - 1) > 4
        assert "varlen_attn" not in caplog.text

    @pytest.mark.parametrize(
        "function", [lambda q, k, v, *ends: q, lambda q, *_, **__: q], ids=["lacks the options", "wrong"]
    )
    def test_rectangles_take_over_if_it_fails_the_check(self, build, monkeypatch, caplog, function):
        stand_in_varlen.install(monkeypatch, function)
        (trainer := build(ShapedGRPOTrainer, settings={"max_steps": 1})).train()
        assert (trainer._speedups.route, caplog.text.count("does not use torch's varlen_attn")) == ("rectangles", 1)


@pytest.mark.parametrize("speedups", [{}, {"share_prompts": False}], ids=["packed", "only skipping"])
def test_cudnn_is_shown_at_most_twice_stocks_shapes_and_no_query_is_wholly_masked(
    compare, monkeypatch, tmp_path, speedups
):
    sdpa, shapes, draw = torch.nn.functional.scaled_dot_product_attention, [], random.Random(0)

    def recording(query, key, value, attn_mask=None, **options):
        if torch.backends.cuda.cudnn_sdp_enabled():
            shapes[-1].add((query.shape, key.shape, attn_mask is None))
        elif torch.is_grad_enabled():  # one of our rectangles
            assert attn_mask is None or attn_mask.any(-1).all()
        return sdpa(query, key, value, attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", recording)
    texts = ["a" * int(min(draw.lognormvariate(4, 0.8), 380)) for _ in range(97)]

    def rollout(prompts, trainer):
        return tiny.scripted(texts[trainer.state.global_step * 7 :])(prompts, trainer)

    settings = {"pad_to_multiple_of": 128, "max_steps": 8, "learning_rate": 1e-3}
    policy = tiny.save_policy(tmp_path / "model", "mistral", sliding_window=100)
    ours, _ = compare(
        settings, speedups, policy, change=lambda base: shapes.append(set()) or base, rollout_func=rollout
    )
    stock_shapes, our_shapes = shapes
    assert len(our_shapes) <= 2 * len(stock_shapes) > 0
    assert (ours["packed"] > 8, ours["logs"][0]["shaping/skipped_rollouts"] > 0) == (not speedups, True)


class TestNoSideEffects:
    """Something else runs in the midst of each packed pass: before its masks are made, or after its first layer."""

    @pytest.fixture(params=["embed_tokens", "layers.1"])
    def during_packed_passes(self, request, compare):
        def during_packed_passes(action):
            results = []

            def interrupt(module, inputs):
                if len(inputs[0]) == 1 and inputs[0].size(1) > 2:
                    results.append(action())

            def change(base):
                class Interrupted(base):
                    def train(self):
                        self.model.model.get_submodule(request.param).register_forward_pre_hook(interrupt)
                        return super().train()

                return Interrupted

            assert 0 < compare(change=change)[0]["packed"] - 1 <= len(results)
            return results

        return during_packed_passes

    @pytest.mark.parametrize("in_thread", [True, False])
    def test_another_model_gets_its_usual_result(self, during_packed_passes, model, in_thread):
        other, ids = AutoModel.from_pretrained(model).requires_grad_(False), torch.arange(12).view(2, 6)

        def forward():
            return other(ids, attention_mask=(ids > 1).long()).last_hidden_state

        expected = forward()
        with ThreadPoolExecutor(1) as pool:
            results = during_packed_passes(lambda: pool.submit(forward).result() if in_thread else forward())
        assert all(torch.equal(result, expected) for result in results)

    def test_a_kernel_that_loads_keeps_the_real_mask_function(self, during_packed_passes):
        """transformers registers a Hub kernel with the mask function that it looks up at that moment."""
        with ThreadPoolExecutor(1) as pool:
            found = during_packed_passes(lambda: pool.submit(ALL_MASK_ATTENTION_FUNCTIONS.__getitem__, "sdpa").result())
        assert set(found) == {sdpa_mask}
