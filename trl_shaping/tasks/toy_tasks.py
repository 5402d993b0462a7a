"""The diagnostic suite's generated tasks. Each has a starting policy with one trouble.

A prompt such as "a3 b17 =" has one word from each of a few lists. What each word means is drawn from the seed, so a
seed is an instance of the task. The test prompts are combinations of words that training never shows.
"""

import random
from collections.abc import Callable, Hashable, Sequence
from itertools import product
from typing import ClassVar

NUMBERS = tuple(map(str, range(1, 13)))
DOORS = ("left", "middle", "right")
EXIT = "exit"
TEST_PROMPTS = 96
_MOST_PROMPTS = 1024


class SuiteTask:
    """Each word stands for a number, and the answer is the words' numbers in order.

    Attributes:
        measure: What the task is scored by: a key of `held_out_measures`.
        learning_rate: GRPO's best of the grid in docs/results.md. Every method trains with it.
        batches: How many batches of rollouts it takes for GRPO's curve to flatten.
        right: For each word, the tokens that are right for it.
        habits: For each word, the weights with which the starting policy writes each token for it.
    """

    name: ClassVar[str]
    measure: ClassVar[str] = "accuracy"
    learning_rate: ClassVar[float] = 2e-3
    batches: ClassVar[int] = 60
    lists: ClassVar[str] = "ab"
    words_a_list: ClassVar[int] = 16
    reply_tokens: ClassVar[Sequence[str]] = NUMBERS
    max_tokens: ClassVar[int] = 4

    def __init__(self, seed: int) -> None:
        self.seed = seed
        rng = random.Random(f"{self.name} {seed}")
        lists = [[f"{name}{number}" for number in range(self.words_a_list)] for name in self.lists]
        self.right: dict[str, Sequence[str]] = {}
        self.habits: dict[str, dict[str, float]] = {}
        for words in lists:
            for number, word in enumerate(words):
                self.right[word], self.habits[word] = self.draw_word(word, number / (len(words) - 1), rng)
        prompts = [" ".join([*words, "="]) for words in product(*lists) if any(map(self.right.get, words))]
        rng.shuffle(prompts)
        self.test = prompts[:TEST_PROMPTS]
        self.train = prompts[TEST_PROMPTS:_MOST_PROMPTS]

    def draw_word(self, word: str, place: float, rng: random.Random) -> tuple[Sequence[str], dict[str, float]]:
        """A word's `right` and `habits`. `place` runs evenly from 0 to 1, so that all instances are about as hard."""
        raise NotImplementedError

    @property
    def vocabulary(self) -> list[str]:
        return [*self.right, "=", *self.reply_tokens]

    def first_reply(self, prompt: str, rng: random.Random) -> str:
        """A completion of the starting policy."""
        return " ".join(filter(None, (_drawn(self.habits[word], rng) for word in _words(prompt))))

    def sound_reply(self, prompt: str, rng: random.Random) -> str:
        """A completion of a teacher."""
        return " ".join(rng.choice(self.right[word]) for word in _words(prompt) if self.right[word])

    def gold(self, prompt: str) -> str:
        return " ".join("/".join(self.right[word]) for word in _words(prompt))

    def answer(self, text: str) -> Hashable:
        """None if the text is not an answer."""
        tokens = text.split()
        return " ".join(tokens) if len(tokens) == len(self.lists) and set(tokens) <= set(NUMBERS) else None

    def reward(self, prompt: str, text: str) -> float:
        numbers = str(self.answer(text)).split()
        return float(all(number in self.right[word] for word, number in zip(_words(prompt), numbers, strict=False)))

    def is_sound(self, prompt: str, text: str) -> bool:
        return self.reward(prompt, text) == 1


class ConfidentWrong(SuiteTask):
    """For a third of the words, the start nearly always gives one and the same wrong number."""

    name = "confident_wrong"

    def draw_word(self, word: str, place: float, rng: random.Random) -> tuple[Sequence[str], dict[str, float]]:
        right, wrong = rng.sample(NUMBERS, 2)
        return [right], _with_rest_spread({right: 0.01, wrong: 0.94} if place < 1 / 3 else {right: 0.8})


class RareSuccess(SuiteTask):
    """The start's chance of a word's number runs from 4% to 80%, and its mistakes are spread evenly."""

    name = "rare_success"
    batches = 90

    def draw_word(self, word: str, place: float, rng: random.Random) -> tuple[Sequence[str], dict[str, float]]:
        right = rng.choice(NUMBERS)
        return [right], _with_rest_spread({right: 0.04 * 20**place})


class ManyRight(SuiteTask):
    """Each word has three right numbers, so a prompt has nine right answers. The start knows them all."""

    name = "many_right"
    measure = "distinct"

    def draw_word(self, word: str, place: float, rng: random.Random) -> tuple[Sequence[str], dict[str, float]]:
        right = rng.sample(NUMBERS, 3)
        return right, _with_rest_spread(dict(zip(right, (0.35, 0.2, 0.1), strict=True)))


class MissedOptions(SuiteTask):
    """Four words are the options A to D. Half of all words are correct, and the start picks each in 4% to 80% of tries.

    The reward is EARS's: 1 for the whole set, -0.5 for a part of it, and -1 otherwise.
    """

    name = "missed_options"
    learning_rate = 1e-3
    batches = 120
    lists = "abcd"
    words_a_list = 8
    reply_tokens = tuple("ABCD")
    max_tokens = 6

    def draw_word(self, word: str, place: float, rng: random.Random) -> tuple[Sequence[str], dict[str, float]]:
        option = word[0].upper()
        is_correct = place < 0.5
        chosen = 0.04 * 20 ** (place * 7 / 3) if is_correct else 0.1
        return [option] if is_correct else [], {option: chosen, "": 1 - chosen}

    def gold(self, prompt: str) -> str:
        return ", ".join(option for word in _words(prompt) for option in self.right[word])

    def answer(self, text: str) -> Hashable:
        options = frozenset(text.split())
        return options if options <= set(self.reply_tokens) else None

    def reward(self, prompt: str, text: str) -> float:
        chosen = set(text.split())
        gold = set(self.gold(prompt).split(", "))
        if chosen == gold:
            return 1.0
        return -0.5 if chosen and chosen < gold else -1.0


class NeedlessLength(SuiteTask):
    """The start says "hmm" up to four times, and is right more often the more it does. No answer needs that."""

    name = "needless_length"
    measure = "length"
    batches = 40
    reply_tokens = (*NUMBERS, "hmm")
    max_tokens = 8

    def draw_word(self, word: str, place: float, rng: random.Random) -> tuple[Sequence[str], dict[str, float]]:
        right = rng.choice(NUMBERS)
        return [right], _with_rest_spread({right: 0.3})

    def first_reply(self, prompt: str, rng: random.Random) -> str:
        pauses = rng.randrange(5)
        is_correct = rng.random() < pauses / 4
        answer = self.gold(prompt) if is_correct else super().first_reply(prompt, rng)
        return "hmm " * pauses + answer

    def answer(self, text: str) -> Hashable:
        return super().answer(text.rpartition("hmm")[2])


class UnsoundReasoning(SuiteTask):
    """Each word stands for a digit. A reply such as "a=3 b=0 odd" gives both, and says whether their sum is even.

    Only that last word is graded, so a digit that is off by two still earns the reward.
    """

    name = "unsound_reasoning"
    measure = "sound"
    batches = 40
    reply_tokens = (*(f"{name}={digit}" for name in "ab" for digit in range(4)), "even", "odd")
    max_tokens = 5

    def draw_word(self, word: str, place: float, rng: random.Random) -> tuple[Sequence[str], dict[str, float]]:
        digit = rng.randrange(4)
        steps = [f"{word[0]}={(digit + off) % 4}" for off in range(4)]
        return steps[:1], dict(zip(steps, (0.45, 0.1, 0.35, 0.1), strict=True))

    def first_reply(self, prompt: str, rng: random.Random) -> str:
        return _with_parity(super().first_reply(prompt, rng))

    def sound_reply(self, prompt: str, rng: random.Random | None = None) -> str:
        return _with_parity(super().gold(prompt))

    def gold(self, prompt: str) -> str:
        return self.sound_reply(prompt).split()[-1]

    def answer(self, text: str) -> Hashable:
        return next((word for word in text.split()[-1:] if word in ("even", "odd")), None)

    def reward(self, prompt: str, text: str) -> float:
        return float(self.answer(text) == self.gold(prompt))

    def is_sound(self, prompt: str, text: str) -> bool:
        return text == self.sound_reply(prompt)


class Corridor(SuiteTask):
    """An agent passes four rooms, which the prompt names. Each has one door that leads on, and the others stay shut.

    A door is a tool, whose result names the room that the agent is now in. It has six calls to get out. The start's
    chance of a room's door runs from 10% to 70%.
    """

    name = "corridor"
    batches = 40
    learning_rate = 5e-4
    lists = "abcd"
    words_a_list = 8
    reply_tokens = (*DOORS, EXIT)
    max_calls = 6
    # Each call takes a door, an end token and a room, and a last turn follows.
    max_tokens = 3 * max_calls + 2

    def draw_word(self, word: str, place: float, rng: random.Random) -> tuple[Sequence[str], dict[str, float]]:
        door = rng.choice(DOORS)
        chance = 0.1 + 0.6 * place
        return [door], dict.fromkeys(DOORS, (1 - chance) / 2) | {door: chance}

    def observation(self, prompt: str, doors: Sequence[str]) -> str:
        """The room that these doors lead to, or the exit."""
        rooms = _words(prompt)
        for door in doors:
            if rooms and door in self.right[rooms[0]]:
                rooms = rooms[1:]
        return rooms[0] if rooms else EXIT

    def first_reply(self, prompt: str, rng: random.Random) -> str:
        return self._episode(prompt, lambda room: _drawn(self.habits[room], rng))

    def sound_reply(self, prompt: str, rng: random.Random) -> str:
        return self._episode(prompt, lambda room: self.right[room][0])

    def answer(self, text: str) -> Hashable:
        return " ".join(word for word in text.split() if word in DOORS) or None

    def reward(self, prompt: str, text: str) -> float:
        return float(self.observation(prompt, str(self.answer(text)).split()) == EXIT)

    def _episode(self, prompt: str, door_of: Callable[[str], str]) -> str:
        doors: list[str] = []
        turns = []
        while (room := self.observation(prompt, doors)) != EXIT and len(doors) < self.max_calls:
            doors.append(door_of(room))
            turns.append(f"{doors[-1]} <end> {self.observation(prompt, doors)}")
        return " ".join(turns)


SINGLE_TURN = (ConfidentWrong, RareSuccess, ManyRight, MissedOptions, NeedlessLength, UnsoundReasoning)
SUITE: dict[str, type[SuiteTask]] = {task.name: task for task in (*SINGLE_TURN, Corridor)}


def _words(prompt: str) -> list[str]:
    return prompt.split()[:-1]


def _drawn(weights: dict[str, float], rng: random.Random) -> str:
    return rng.choices(list(weights), list(weights.values()))[0]


def _with_rest_spread(chances: dict[str, float]) -> dict[str, float]:
    return dict.fromkeys(NUMBERS, (1 - sum(chances.values())) / (len(NUMBERS) - len(chances))) | chances


def _with_parity(steps: str) -> str:
    return f"{steps} {'odd' if sum(int(step[-1]) for step in steps.split()) % 2 else 'even'}"
