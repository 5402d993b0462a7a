"""The manual's agent, and a tiny model that calls its tools."""

from itertools import product

from trl_shaping.rewards import TurnRewards

from .files import write_jsonl

PROMPTS = [f"a{a} b{b} c{c} d{d} =" for a, b, c, d in product(range(8), repeat=4)][::173]
LIMITS = {"max_tool_calling_iterations": 6}


class Corridor:
    def __init__(self, jammed=None):
        self._jammed = jammed

    def reset(self, prompt, **row):
        self.rooms = prompt[-1]["content"].split()[:-1]
        self.progress = TurnRewards()

    def left(self) -> str:
        """Try the left door."""
        return self._try(0)

    def middle(self) -> str:
        """Try the middle door."""
        return self._try(1)

    async def right(self) -> str:
        """Try the right door."""
        return self._try(2)

    def _try(self, door):
        if door == self._jammed:
            raise ValueError("jammed")
        if self.rooms and door == int(self.rooms[0][1]) % 3:
            self.rooms.pop(0)
            self.progress.add(0.25)
        return self.rooms[0] if self.rooms else "exit"


class OwnCorridor(Corridor):
    """It gives its own prompt and reward."""

    def reset(self, **row):
        super().reset([{"content": PROMPTS[3]}])
        return PROMPTS[3]

    def get_reward(self):
        return 0.7


def progress_reward(environments, **kwargs):
    return [corridor.progress for corridor in environments]


def left() -> str:
    """Try the left door."""
    return "exit"


def write_rooms(folder):
    """As plain text, which the jobs must turn into chats."""
    return str(write_jsonl(folder / "rooms.jsonl", [{"prompt": prompt} for prompt in PROMPTS]))


def trainers_greedy_episodes(model, folder, **settings):
    """Each prompt's messages and reward, from one step of stock TRL."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from . import tiny

    episodes = {}

    def kept(prompts, completions, environments, **kwargs):
        for prompt, messages, corridor in zip(prompts, completions, environments, strict=True):
            episodes[prompt[-1]["content"]] = (messages, sum(corridor.progress))
        return [0.0] * len(prompts)

    sizes = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2 * len(PROMPTS)}
    args = GRPOConfig(**tiny.settings(folder, max_completion_length=20, top_k=1, **sizes | LIMITS | settings))
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": prompt}]} for prompt in PROMPTS])
    GRPOTrainer(model, kept, args, rows, environment_factory=Corridor).train()
    return episodes


def evaluated_episodes(model, folder, **keys):
    from trl_shaping.evaluation import evaluate

    from .files import read_jsonl

    agent = {"environment_factory": "tests.agent.Corridor", "grader": "tests.agent.progress_reward"}
    keys = {"temperature": 0, "max_new_tokens": 20} | LIMITS | agent | keys
    table = evaluate(model_name_or_path=model, tasks=write_rooms(folder), output_dir=folder / "eval", **keys)
    return table.set_index("metric")["value"], read_jsonl(folder / "eval/samples/rooms.jsonl")[1:]
