import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import replay
from trl_shaping.answers.identity import MathAnswer, answer_ids, answer_reader
from trl_shaping.answers.math.grader import MathGrader
from trl_shaping.methods import VANE


def test_coverage_goes_by_the_options_that_an_own_extractor_reads():
    read = answer_reader(lambda text: set(text.split()))
    covered = [read(text, gold).has_gold_option for text, gold in (("A B", "A, C"), ("B", "A, C"), ("B", "12"))]
    assert covered == [True, False, None]


class TestSameAnswer:
    def ids(self, answers, gold, extractor="auto"):
        read = answer_reader(extractor)
        return answer_ids([read(f"<answer>{answer}</answer>", gold).answer for answer in answers])

    @pytest.mark.parametrize("gold", ["3", "n", None])
    def test_equal_values_are_one_answer_and_so_are_unreadable_ones(self, gold):
        answers = ["1/2", "", "0.5", "(n+1)^2", r"\frac{2}{4}", "n^2+2n+1", " ", "3"]
        assert self.ids(answers, gold) == [0, 1, 0, 2, 0, 2, 1, 3]

    @pytest.mark.parametrize("gold", ["A, C", None])
    def test_equal_sets_are_one_answer(self, gold):
        assert self.ids(["A, C", "CA", "a and c", "A", ""], gold) == [0, 0, 0, 1, 2]

    @given(st.permutations(["x=1", "1", "y=1", "2", "1.0"]))
    def test_classes_do_not_depend_on_the_order(self, answers):
        def classes(order):
            ids = self.ids(order, "1", "math")
            return {frozenset(a for a, i in zip(order, ids, strict=True) if i == wanted) for wanted in ids}

        assert classes(answers) == classes(sorted(answers))


SAME = [
    ["2x+4y=2", "x+2y=1", "2x + 4y - 2 = 0"],
    ["y = 3x + 1", "3x - y = -1"],
    ["(x+1)^2", "x^2+2x+1"],
    [r"\frac{1}{3}", "0.333333", r"0.\overline{3}"],
    [r"\sqrt{2}", "1.414214", r"\frac{2}{\sqrt{2}}"],
    ["-7", "k = -7", "She owes -7 dollars.", r"-\sqrt{49}"],
    ["0", "0.0", r"\ln 1"],
    ["(1, 2)", r"(1, \sqrt{4})"],
    ["(2, 1)"],
    ["3, 4", "4, 3"],
    [r"[5, \infty)", r"x \ge 5"],
    [r"35\%", "0.35"],
    ["Mary", r"\text{mary}"],
    ["Myra"],
    ["4:20 p.m.", "16:20"],
    ["1:05 p.m."],
    ["101_2", "101_{2}"],
    ["101_3"],
    ["2+3i", "3i+2"],
    [r"\frac{1}{2} + ) ("],
]


def test_fingerprints_keep_equal_answers_together_and_others_apart():
    ids = iter(answer_ids([MathAnswer(text) for same in SAME for text in same]))
    assert [[next(ids) for _ in same] for same in SAME] == [[i] * len(same) for i, same in enumerate(SAME)]


@pytest.fixture
def requests(monkeypatch):
    seen, ask = [], MathGrader._ask
    monkeypatch.setattr(MathGrader, "_ask", lambda self, *request: seen.append(request[0]) or ask(self, *request))
    return seen


@pytest.mark.parametrize(
    "form", ["2x+{}y=2", "x+y=10000{}", "{}x+y-1=0", "x^2+{}x", r"\sqrt{{{}}}+1", r"x \le {}", "({}, 1)"]
)
def test_different_answers_are_evaluated_once_each_and_never_compared(requests, form):
    assert answer_ids([MathAnswer(form.format(n)) for n in range(10, 26)]) == list(range(16))
    assert requests == ["fingerprints"] * 16


def test_a_metric_alone_takes_no_symbolic_work_and_replay_still_compares_by_value(build, requests, tmp_path):
    texts = [f"Answer: {answer}" for answer in ("x+x", "2x", "1/2", "0.5")]

    def trained(methods):
        settings = {"max_steps": 1, "per_device_train_batch_size": 4, "log_rollouts": True}
        reward = {"rewards": lambda **_: [1.0, 0.0, 1.0, 0.0], "rollout_func": tiny.scripted(texts)}
        (trainer := build(ShapedGRPOTrainer, ShapedGRPOConfig, settings=settings, methods=methods, **reward)).train()
        return trainer

    assert trained([]).state.log_history[0]["shaping/k_eff"] == pytest.approx(2**1.5)  # shares of 1/4, 1/4 and 1/2
    assert (replay(tmp_path, {"grpo": "grpo"}).summary["k_eff"]["grpo"], requests) == (pytest.approx(2**1.5), [])
    assert replay(tmp_path, {"vane": VANE(balance=1)}).summary["k_eff"]["vane"] == pytest.approx(2)
    assert trained([VANE(balance=1)]).state.log_history[0]["shaping/k_eff"] == pytest.approx(2)
