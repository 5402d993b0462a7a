import os
import random
import re
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.files import cases, read_jsonl, write_jsonl
from trl_shaping._utils.limited_process import LimitedProcess
from trl_shaping.answers.identity import MathAnswer, answer_ids
from trl_shaping.answers.math.extraction import gold_math_answer
from trl_shaping.answers.math.grader import MathGrader
from trl_shaping.evaluation import evaluate
from trl_shaping.rewards import math_correctness_reward
from trl_shaping.tasks import load_task

TOWER = "7^{7^{7^{7^{7}}}}"


def reward(completion, gold, question="q", **kwargs):
    return math_correctness_reward(prompts=[question], completions=[completion], answer=[gold], **kwargs)[0]


def box(answer):
    return rf"So $\boxed{{{answer}}}$."


@pytest.mark.parametrize(
    "case",
    [
        *cases("math.jsonl"),
        *cases("math_2.jsonl"),
        *cases("math_3.jsonl"),
        *cases("math_4.jsonl"),
        *cases("math_kinds.jsonl"),
        *cases("math_3_kinds.jsonl"),
    ],
)
def test_cases(case):
    logged = {}
    score = reward(case["completion"], case["gold"], case.get("question", "q"), log_metric=logged.__setitem__)
    assert score == float(case["correct"])
    assert logged == {"math/grader_failures": int(case["id"].startswith("tower"))}


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("18 dollars", "18"),
        ("5 m", "5"),
        ("5cm", "5"),
        (r"60\,\mathrm{km}/\mathrm{h}", "60"),
        (r"\text{12 apples}", "12"),
        (r"\textbf{12}", "12"),
        ("€1,250.50", "1250.5"),
        ("1 000 000", "10^6"),
        ("10{,}000", "10000"),
        (r"\frac{1,000}{3}", "1000/3"),
        ("48°", r"48^{\circ}"),
        ("−3", "-3"),
        ("１２", "12"),
        (r"4.5 \times 10^{33}", "4.5e33"),
        ("1e-7", 0.0000001),
        ("0.333333", r"\frac13"),
        ("1.414214", r"\sqrt{2}"),
        ("2√3", r"\sqrt{12}"),
        ("1 1/2", "1.5"),
        ("x = 5", "5"),
        ("2x - y = -1", "y = 2x + 1"),
        (r"\frac{n^2+n}{2}", "n(n+1)/2"),
        (r"4.5 \cdot 10^{33} \pi", r"45e32\pi"),
        ("5", "x=5"),
        ("25", r"25\%"),
        ("2e - 1", "2e-1"),
        ("[0, 100]", "[0,100]"),
        (r"1 \text{ and } 2", ["2", "1"]),
        (r"(0.5, \sqrt{4})", r"\left(\frac12, 2\right)"),
        (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"),
        (r"\sin^2 1 + \cos^2 1 - 1", "0"),
        (r"4:30 \text{ p.m.}", r"\text{4:30 p.m.}"),
        ("18", "She makes 9 * 2 = $<<9*2=18>>18.\n#### 18"),
        ("18", r"Hence the total is $\boxed{18}$ in all."),
        ("18", {"ground_truth": "18", "style": "rule"}),
        ("60 mph", "60 miles per hour"),
        ("40 in total", "40 hours"),
        ("30 degrees", "30 degrees Celsius"),
        (r"25^\circ C", r"25 \text{ degrees Celsius}"),
        ("5 cm in length", "5 centimetres"),
        ("0.5 t", r"\frac{t}{2} \text{ cm}"),
        (r"\left\{ t \,\middle|\, t \le 2 \right\}", r"(-\infty, 2]"),
        (r"\{x | x < 1 \text{ or } x > 2\}", r"(-\infty, 1) \cup (2, \infty)"),
        (r"a_1 = \frac12; a_2 = 3", "0.5, 3"),
        (r"\text{Minimum: } 4, \text{ Maximum: } 11", "4,11"),
        (r"f(t) = \tan t \text{ for every real } t", r"f(x)=\tan x"),
        (r"T_{\min} = \frac{a}b", "a/b"),
        ("true", True),
        ("12345678901234567890123", 12345678901234567890123),
    ],
)
def test_equal_answers(answer, gold):
    assert reward(box(answer), gold) == 1


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("2", "2ab"),
        ("2", "2 m"),
        ("2t", "2"),
        (r"5 \text{ million}", "5"),
        (r"5 \text{ or } 6", "5"),
        (r"5 \text{ or more}", "5"),
        (r"4:30 \text{ a.m.}", r"4:30 \text{ p.m.}"),
        ("1", "1, 2"),
        ("1", ["1", "2"]),
        ("(-4, 3)", "(3,-4)"),
        ("[2, 5]", "[2,5)"),
        ("1 1/2", "11/2"),
        ("100", "[0,100]"),
        ("2e-9", "1e-9"),
        ("1e-9", "0"),
        ("(2e-20, 1)", "(1e-20, 1)"),
        ("(0.0000001, 0.0000002)", "(0.0000002, 0.0000001)"),
        (r"\sqrt{2} \cdot 10^{-20}", r"\sqrt{3} \cdot 10^{-20}"),
        ("2e-20 x", "1e-20 x"),
        (r"\begin{pmatrix} 2e-9 \\ 1 \end{pmatrix}", r"\begin{pmatrix} 1e-9 \\ 1 \end{pmatrix}"),
        ("0.33", r"\frac13"),
        ("y = 1.5", "x = 1.5"),
        ("1000001", "1000000"),
        ("12345678901234567890124", "12345678901234567890123"),
        ("100000000000000000001", "1.0e20"),
        ("5 m", "5 cm"),
        ("5 kg", "5 cm"),
        ("It takes 5 h", "5 minutes"),
        ("60 km/h", "60 mph"),
        (r"25^\circ F", r"25^\circ C"),
        ("5 yen", "5 yuan"),
        ("5 厘米", "5 千米"),
        (r"\{x \in \mathbb{Z} \mid 0 \le x \le 6\}", "[0, 6]"),
        (r"\{x \mid 2x > 6\}", r"(3, \infty)"),
        ("8 red pens or 3 blue pens", "8,3"),
        ("at least 8 pens and 3 pencils", "8,3"),
        ("x = 8, y = 3, z = 1", "8,3"),
        ("x + y = 8, x - y = 3", "8,3"),
        ("x = 8, y = 8", "8,3"),
        (r"f(x) = 3 \text{ for all } x > 0", "f(x)=3"),
        ("f(m) = m + n", "f(n)=2n"),
        ("g(m) = 2m", "f(n)=2n"),
        ("1/0", "0"),
        (r"\frac{1}{2} + ) (", "0.5"),
        ("9" * 100_000, "9"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_unequal_answers(answer, gold):
    assert reward(box(answer), gold) == 0


@pytest.mark.parametrize(
    ("completion", "score"),
    [
        ("**Final Answer:** **7**", 1),
        ("### Answer:\n\n\\[\n7\n\\]", 1),
        ("Answer: 6\nNo.\nFinal answer: $7$.", 1),
        ("<answer>The total is 7 apples.</answer>", 1),
        ("<answer>7</answer>\nAnswer: 6", 0),
        ("\\boxed{7}\nTo check the answer: 7 + 1 is 8.", 1),
        ("\\boxed{7}\n\n**Final Answer:**", 1),
        ("\\boxed{6}\n\n**Final Answer:** 7", 1),
        ("<answer>7</answer> So the answer is 6", 1),
        (r"\boxed{\text{Answer: } 6} <answer>7</answer>", 1),
        (r"<answer>6</answer> \boxed{7}", 1),
        (r"$\boxed 7$", 1),
        (r"\boxed{7} or \boxed{7}", 1),
        (r"\boxed{6} or more would not fit in the bag, so \boxed{7}", 1),
        (r"$x=\boxed{6}$, or maybe $x=\boxed{7}$", 0),
        (r"\boxed{6} \text{ or } \boxed{7}, \boxed{7}", 0),
        (r"\boxed{6}或\boxed{7}", 0),
        (r"\boxed{7} and then \boxed{}", 0),
        (r"Answer: 7. Or rather \boxed{7", 0),
        (r"<think>\boxed{7}</think> I give up.", 0),
        (r"<think>a</think>\boxed{7}<think>But wait", 0),
        ("Final answer: Shop 2 sells 7.\nThe answer is: 7", 1),
        ("Answer: 7\nThe answer is: 6", 0),
        ("It comes to 7", 0),
    ],
)
def test_where_the_answer_is_taken_from(completion, score):
    assert reward([{"role": "assistant", "content": completion}], 7) == score


@pytest.mark.parametrize(
    ("answer", "gold", "question", "by_default", "if_strict"),
    [
        ("19 jabłek", "19", "Ile jabłek ma Ola?", 1, 1),
        ("co najmniej 19", "19", "Ile jabłek ma Ola?", 0, 0),
        ("Ola ma co najmniej 19 jabłek", "19", "Ile jabłek ma Ola?", 0, 0),
        ("co najmniej 19", "19", "How many?", 0, 0),
        ("Almeno 19", "19", "Quante mele?", 0, 0),
        ("19 miljoonaa", "19", "Kuinka monta?", 0, 0),
        (r"\sqrt{2} \text{ miljoonaa}", r"\sqrt2", "Kuinka monta?", 0, 0),
        ("щонайменше 19", "19", "Скільки?", 0, 0),
        ("Zbyszko keeps 19 cupcakes.", "19", "How many?", 1, 0),
        ("Ella tiene 19 manzanas", "19", "¿Cuántas?", 1, 0),
        (r"19 \text{ mmHg}", "19", "What pressure?", 1, 0),
        (r"v_{\text{esc}} = 19\,\mathrm{kpc}", "19", "How fast?", 1, 0),
        (r"x = 19 \text{ km}", "19", "How far?", 1, 1),
        ("19个苹果", "19", "一共有多少个苹果？", 1, 1),
        ("19个梨", "19", "一共有多少个苹果？", 1, 0),
        ("yx + sqrt(4)", "xy + 2", "Simplify.", 1, 1),
        ("15% Loss", "15% loss", "What happened?", 1, 1),
    ],
)
def test_words_must_be_in_a_known_language_or_if_strict_in_the_question(answer, gold, question, by_default, if_strict):
    scores = [reward(f"<answer>{answer}</answer>", gold, question, strict=strict) for strict in (False, True)]
    assert scores == [by_default, if_strict]


def test_evaluation_reads_words_as_the_reward_does(tmp_path):
    replies = ["Answer: co najmniej 19", "Answer: 19 pears", "Answer: 19 jabłek", "Answer: 19"]
    rows = [{"question": "Ile jabłek?", "answer": "19", "completion": replies}]
    settings = {"completions": write_jsonl(tmp_path / "rows.jsonl", rows), "output_dir": tmp_path / "out"}
    assert [evaluate(**settings, strict=strict)["value"][0] for strict in (False, True)] == [0.75, 0.5]


def test_a_row_without_gold_is_skipped_and_an_empty_gold_is_an_error():
    assert reward(box(1), None) is None
    with pytest.raises(ValueError, match="holds no maths answer"):
        reward(box(1), " ")


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "{}.0", r"\${:,}", r"{} \text{{ cm}}", "{}e0"]))
def test_an_integer_equals_its_spellings_and_not_its_neighbour(number, form):
    assert (reward(box(form.format(number)), number), reward(box(form.format(number + 1)), number)) == (1, 0)


PIECES = [*"0129 .,:_^(){}/-=%'axRA½²万", " miles ", "**", "...", "pi", "cm", "th", "p.m.", "(C)", "or"]
PIECES += [r"\text{", r"\boxed{", r"\frac", r"\overline", r"\sqrt"]


@given(*[st.lists(st.sampled_from(PIECES), max_size=12).map("".join)] * 2)
def test_any_text_gets_a_verdict_and_a_class(answer, other):
    assert reward(f"<answer>{answer}</answer>", "7") in (0, 1)
    assert set(answer_ids([MathAnswer(answer), MathAnswer(other)])) in ({0}, {0, 1})


@pytest.mark.slow
class TestLimits:
    def test_a_hang_costs_one_verdict(self, caplog):
        grader = MathGrader(timeout=1)
        pairs = [("1", TOWER), ("2", TOWER), ("x^2", r"x \cdot x")]
        assert grader.grade(pairs) == [None, None, True]
        assert grader.failures == 1
        assert "time or memory limit" in caplog.text

    @pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
    def test_a_memory_blow_up_costs_one_verdict(self):
        grader = MathGrader(timeout=600, memory_bytes=300 * 1024**2)
        assert grader.grade([("1", "2^{2^{2^{34}}}"), ("x^2", r"x \cdot x")]) == [None, True]

    def test_a_worker_that_died_while_idle_costs_nothing(self):
        grader = MathGrader()
        assert grader.grade([("2x", "x+x")]) == [True]
        os.kill(grader._process._process.pid, signal.SIGKILL)
        grader._process._process.wait()
        assert (grader.grade([("3x", "x+2x")]), grader.failures) == ([True], 0)

    @pytest.mark.parametrize("dying", [1, 2, 3], ids=["the gold", "the answer", "the comparison"])
    def test_a_worker_that_dies_at_work_is_started_and_asked_again(self, monkeypatch, dying):
        calls, ask = [], LimitedProcess.ask

        def killing(process, *request):
            calls.append(request)
            if len(calls) == dying:
                process._process.kill()
            return ask(process, *request)

        monkeypatch.setattr(LimitedProcess, "ask", killing)
        grader = MathGrader()
        assert (grader.grade([("2x", "x+x"), ("2x", "3x"), ("2x", "4x/2")]), grader.failures) == (
            [True, False, True],
            0,
        )
        assert calls[dying] == calls[dying - 1]

    def test_a_worker_that_cannot_start_is_an_error_and_not_a_wrong_answer(self, tmp_path, monkeypatch):
        (tmp_path / "math_verify.py").write_text("raise ImportError('broken install')")
        monkeypatch.syspath_prepend(tmp_path)
        with pytest.raises(RuntimeError, match="broken install"):
            MathGrader().grade([("2x", "x+x")])

    def test_threads_get_their_own_verdicts(self):
        with ThreadPoolExecutor(4) as pool:
            scores = pool.map(lambda n: reward(box(rf"\sqrt{{{n * n + n % 2}}}"), n), range(1, 25))
        assert list(scores) == [0, 1] * 12

    def test_works_in_a_script_with_no_main_guard(self, tmp_path):
        script = tmp_path / "script.py"
        script.write_text(
            "from trl_shaping.rewards import math_correctness_reward as reward\n"
            "print(reward(['q'], ['Answer: x+x'], answer=['2x']))"
        )
        assert subprocess.check_output([sys.executable, script], text=True) == "[1.0]\n"


class TestRealData:
    def disagreements(self, data, column):
        rows = read_jsonl(data / "outputs/qwen_math_cot_100x8.jsonl")
        assert sum(len(row["response"]) for row in rows) == 800
        return [
            (row["idx"], label)
            for row in rows
            for response, label in zip(row["response"], row["score"], strict=True)
            if reward(response, row[column]) != label
        ]

    def test_agrees_with_799_published_labels_on_the_gold_that_they_were_made_with(self, data):
        assert self.disagreements(data, "gt") == [(72, False)]  # 10000 for 10{,}000, labelled wrong

    def test_differs_on_the_original_gold_only_where_a_right_answer_is_labelled_wrong(self, data):
        assert self.disagreements(data, "answer") == [(3, False)] * 8 + [(72, False)]  # 3 is "4:30 p.m."

    @pytest.mark.parametrize(
        ("name", "column"),
        [("math500", "answer"), ("minerva", "solution"), ("olympiadbench", "final_answer"), ("amc", "answer")],
    )
    def test_stored_golds_are_accepted_in_a_box(self, data, name, column):
        golds = [row[column] for row in read_jsonl(data / f"eval/{name}.jsonl")]
        assert [gold for gold in golds if not reward(box(gold_math_answer(gold)), gold)] == []


MATHS_SETS = ("aime24", "aime25", "amc", "math500", "minerva", "olympiadbench", "gsm8k", "dapo_math")
# Not the index of a letter, the end of a decimal that may be rounded, or the rest of a number that was already taken.
DIGIT = re.compile(r"(?<![\d.])(?<![A-Za-z}]_)(?<![A-Za-z}]_\{)[1-9]")


def changed(gold, rng):
    """Wrong answers that are near the gold, by their kind."""
    if digits := list(DIGIT.finditer(gold)):
        digit = rng.choice(digits)
        yield "digit", gold[: digit.start()] + rng.choice("23456789".replace(digit[0], "")) + gold[digit.end() :]
    is_zero = not re.search(r"[1-9A-Za-z]", gold)
    if signs := list(re.finditer(r"(?<!e)[-+](?!\\infty)", gold)):
        sign = rng.choice(signs)
        yield "sign", gold[: sign.start()] + "+-"[sign[0] == "+"] + gold[sign.end() :]
    elif not is_zero and re.match(r"[\d.]|\\frac|\\sqrt", gold) and not gold.startswith("0,"):
        yield "sign", f"-{gold}"
    if based := re.fullmatch(r"(\d+)_\{?(\d+)\}?", gold):
        yield "base", f"{based[1]}_{{{int(based[2]) + 1}}}"
    elif re.fullmatch(r"\d{2,}", gold):
        yield "base", f"{gold}_{{{rng.randint(11, 16)}}}"
    depths = [
        gold[:i].count("(") + gold[:i].count("[") - gold[:i].count(")") - gold[:i].count("]") for i in range(len(gold))
    ]
    commas = [
        i
        for i, mark in enumerate(gold)
        if mark == "," and depths[i] == 0 and gold[:i].count("{") == gold[:i].count("}")
    ]
    if commas:
        yield "dropped part", gold[: rng.choice(commas)]


@pytest.mark.slow
def test_each_real_gold_accepts_itself_and_none_of_its_changed_forms(data):
    tasks = {name: load_task(name, "train" if name == "dapo_math" else "test", data) for name in MATHS_SETS}
    golds, rng = [gold for rows in tasks.values() for gold in rows["answer"]], random.Random(0)

    def scores(answers, golds):
        return math_correctness_reward(["q"] * len(golds), list(map(box, answers)), answer=golds)

    # Another spelling too, since equal texts are settled before any parsing.
    for spelt in (golds, [rf"\displaystyle {gold}\," for gold in golds]):
        assert [gold for gold, score in zip(golds, scores(spelt, golds), strict=True) if not score] == []
    wrong = [(kind, answer, gold) for gold in golds for kind, answer in changed(gold, rng)]
    _, answers, their_golds = zip(*wrong, strict=True)
    print(len(golds), "golds and", len(wrong), "changed ones:", Counter(kind for kind, *_ in wrong))
    assert [case for case, score in zip(wrong, scores(answers, their_golds), strict=True) if score] == []
    assert (len(golds), len({kind for kind, *_ in wrong})) == (20_300, 4)
