"""The tiny policy that a task's runs start from, and the process reward model of the task that has reasoning."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback

from ...reward_model.config import ProcessRewardConfig
from ...reward_model.targets import similarity_targets
from ...reward_model.trainer import ProcessRewardTrainer
from ...tasks.toy_tasks import Corridor, SuiteTask, UnsoundReasoning
from ..tiny_model import tiny_llama, vocabulary_of, wrapped_tokenizer
from .corridor import CHAT_TEMPLATE, RESPONSE_TEMPLATE

QUIET_CPU: dict[str, Any] = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "disable_tqdm": True,
    "save_strategy": "no",
    "logging_strategy": "no",
    "report_to": "none",
}
Reply = Callable[[str, random.Random], str]
_STEPS = 300
_REPLIES_A_STEP = 128


def ready_start(task: SuiteTask, folder: Path) -> Path:
    """`folder`, with the task's starting models in it. The first run that needs them makes them."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not (folder / "finished").exists():
            save_start(task, folder)
            (folder / "finished").touch()
    return folder


def ready_teacher(task: SuiteTask, start: Path) -> Path:
    """A model like the start, which has learned correct replies to the training prompts."""
    with FileLock(start / ".lock"):
        if not (start / "teacher/tokenizer.json").exists():
            save_imitation(task, task.sound_reply, start / "teacher")
    return start / "teacher"


def save_imitation(task: SuiteTask, reply: Reply, folder: Path) -> None:
    tokenizer = _tokenizer(task)
    _imitation(task, reply, tokenizer).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_start(task: SuiteTask, folder: Path) -> None:
    save_imitation(task, task.first_reply, folder / "policy")
    if isinstance(task, UnsoundReasoning):
        _save_reward_model(task, folder)


def _tokenizer(task: SuiteTask) -> PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel(vocabulary_of(task.vocabulary), "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = wrapped_tokenizer(words)
    if isinstance(task, Corridor):
        tokenizer.chat_template = CHAT_TEMPLATE
        tokenizer.response_template = RESPONSE_TEMPLATE
    return tokenizer


def _imitation(task: SuiteTask, reply: Reply, tokenizer: PreTrainedTokenizerFast) -> LlamaForCausalLM:
    """A one-layer Llama that has learned `reply` on the task's training prompts, from ever new replies."""
    model = tiny_llama(tokenizer, task.seed, layers=1, intermediate_size=128, window=64)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _STEPS)
    rng = random.Random(task.seed)
    ids_of = tokenizer.get_vocab()
    for _ in range(_STEPS):
        rows = []
        for prompt in rng.choices(task.train, k=_REPLIES_A_STEP):
            text = f"{prompt} {reply(prompt, rng)} <end>"
            rows.append(torch.tensor([ids_of[word] for word in text.split()]))
        ids = pad_sequence(rows, batch_first=True)
        # The padding has the id 0, and all prompts of a task have the same length.
        is_reply = (ids != 0) & (torch.arange(ids.size(1)) > len(task.lists))
        model(ids, labels=ids.where(is_reply, -100), use_cache=False).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model


def _save_reward_model(task: UnsoundReasoning, folder: Path) -> None:
    """EARS's recipe, with one teacher, and with a trace's counts of words as its embedding."""
    rng = random.Random(task.seed)
    weak_traces = {}
    for prompt in task.train:
        weak_traces[prompt] = [task.first_reply(prompt, rng) for _ in range(32)]
    teacher_traces = {prompt: task.sound_reply(prompt) for prompt in task.train}

    def word_counts(texts: Sequence[str]) -> list[list[int]]:
        return [[text.split().count(word) for word in task.reply_tokens] for text in texts]

    targets = similarity_targets(weak_traces, {"teacher": teacher_traces}, word_counts)
    args = ProcessRewardConfig(
        str(folder / "reward-model"),
        input_template="{question} {reasoning} =",
        max_steps=400,
        per_device_train_batch_size=64,
        learning_rate=5e-3,
        seed=task.seed,
        **QUIET_CPU,
    )
    verbosity = transformers.logging.get_verbosity()
    # transformers would warn that the head's weights are new, which is as it should be.
    transformers.logging.set_verbosity_error()
    trainer = ProcessRewardTrainer(str(folder / "policy"), args, targets)
    transformers.logging.set_verbosity(verbosity)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()
