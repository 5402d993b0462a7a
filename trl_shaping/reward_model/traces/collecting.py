"""The `traces` job: weak and strong traces for a data set's questions, and their similarity targets."""

import random
from dataclasses import dataclass
from pathlib import Path

from datasets import Dataset

from ..._utils.errors import InputError, require_positive
from ..._utils.names import file_name
from ..._utils.settings import Config, load_settings, setting
from ..._utils.yaml_text import inline_yaml
from ...embeddings import SentenceEmbedder
from ...runs.locks import write_lock
from ...sampling import LocalModel, Request
from ...sampling.checkpoints import lacks_chat_template
from ...tasks.splits import TaskArguments, load_split
from ..targets import DEFAULT_TARGET_EMBEDDER, save_targets, similarity_targets
from .providers import Inquiry, Provider, build_provider, run_inquiries
from .questions import DEFAULT_TEACHER_PROMPT, TraceQuestion, check_teacher_prompt, distinct_questions
from .report import REPORT_FILE, report_outcomes
from .trace_file import TraceFile

_WEAK = "weak"


@dataclass
class TraceArguments:
    output_dir: str | None = setting(None, "Where the replies and the targets go.")
    weak_traces: str | None = setting(None, "A mapping with model_name_or_path, base_url or file.")
    teachers: list[str] = setting([], "Such mappings, each with a name. api_key_env names an endpoint's key.")
    traces_per_question: int = setting(4, "How many weak traces a model is asked for.")
    max_questions: int | None = setting(None, "Use a fixed sample of this many questions.")
    teacher_prompt: str = setting(DEFAULT_TEACHER_PROMPT, "What teachers are asked, with {question} and {answer}.")
    embedding_model: str = setting(DEFAULT_TARGET_EMBEDDER, "A sentence-transformers model.")
    embedding_device: str | None = setting(None, "Where the embedder runs. By default, on an accelerator.")
    embedding_dtype: str = setting("auto", "The embedder's dtype. By default as saved.")
    retry_unusable: bool = setting(False, "Ask again for saved replies that are empty, refused or cut off.")

    def __post_init__(self) -> None:
        for name in ("output_dir", "weak_traces", "teachers"):
            if not getattr(self, name):
                raise InputError(f"{name} is not set.")
        require_positive(int, traces_per_question=self.traces_per_question)
        if self.max_questions is not None:
            require_positive(int, max_questions=self.max_questions)
        check_teacher_prompt(self.teacher_prompt)


SETTINGS = (TraceArguments, TaskArguments)


def collect_traces(config: Config = None, **keys: object) -> Dataset:
    """Collect weak traces and teachers' traces, and return the reward model's targets.

    The replies and the targets are saved in `output_dir`, and a second call asks only for the replies that are missing.

    Args:
        config: A YAML file, or a mapping of keys.
        **keys: `dataset_name`, `weak_traces`, `teachers`, `output_dir` and the other keys that `trl-shaping traces
            --help` lists. They win over the config.
    """
    args, data = load_settings(SETTINGS, config, keys)
    _, weak = build_provider("weak_traces", inline_yaml(args.weak_traces))
    teachers = [build_provider(f"Teacher {i}", inline_yaml(entry)) for i, entry in enumerate(args.teachers, start=1)]
    names = [_WEAK, *(name for name, _ in teachers)]
    if len(set(map(file_name, names))) < len(names):
        raise InputError(f"Give each teacher its own name, other than '{_WEAK}'. They are: {', '.join(names[1:])}.")
    as_strings = isinstance(weak, LocalModel) and lacks_chat_template(weak.model_name_or_path, weak.trust_remote_code)
    questions = distinct_questions(load_split(data, data.dataset_train_split, as_strings))
    if args.max_questions is not None:
        # With `shuffle` and not `sample`, a larger sample holds every smaller one.
        random.Random(0).shuffle(questions)
        questions = questions[: args.max_questions]

    folder = Path(args.output_dir)
    with write_lock(folder):
        return _collect(args, folder, questions, weak, dict(teachers))


def _collect(
    args: TraceArguments, folder: Path, questions: list[TraceQuestion], weak: Provider, teachers: dict[str, Provider]
) -> Dataset:
    def inquiry(name: str, provider: Provider, requests: list[Request], **settings: str) -> Inquiry:
        log = folder / "replies" / f"{file_name(name)}.jsonl"
        return Inquiry(name, provider, requests, log, args.retry_unusable, **settings)

    def teacher_inquiry(name: str, provider: Provider) -> Inquiry:
        # A file is asked nothing, so its questions need no gold.
        template = "" if isinstance(provider, TraceFile) else args.teacher_prompt
        requests = [Request(question.text, question.teacher_prompt(template)) for question in questions]
        return inquiry(name, provider, requests, teacher_prompt=template)

    weak_requests = []
    for question in questions:
        weak_requests += [Request(question.text, question.prompt, draw) for draw in range(args.traces_per_question)]
    weak_inquiry = inquiry(_WEAK, weak, weak_requests)
    teacher_inquiries = [teacher_inquiry(name, provider) for name, provider in teachers.items()]
    # The embedder loads first, so that a fault in it shows before anything is paid for.
    embedder = SentenceEmbedder(args.embedding_model, device=args.embedding_device, dtype=args.embedding_dtype)

    started = [weak_inquiry]
    try:
        weak_traces = _run(started, folder)[_WEAK]
        # A question with no weak trace gives no row, so no teacher is paid for it.
        for each in teacher_inquiries:
            each.requests = [request for request in each.requests if request.question in weak_traces]
        started = [weak_inquiry, *teacher_inquiries]
        strong = _run(teacher_inquiries, folder)
    finally:
        print(report_outcomes(started, folder))
    first = {}
    for name, found in strong.items():
        first[name] = {question: traces[0] for question, traces in found.items()}
    targets = similarity_targets(weak_traces, first, embedder)
    path = save_targets(targets, folder, args.embedding_model)
    print(f"Saved {len(targets)} rows, for {len(set(targets['question']))} of {len(questions)} questions, to {path}")
    failed = sum(len(each.errors) for each in started)
    if failed:
        print(f"{failed} request(s) got no reply, and the same command asks for them again. See {folder / REPORT_FILE}")
    return targets


def _run(inquiries: list[Inquiry], folder: Path) -> dict[str, dict[str, list[str]]]:
    run_inquiries(inquiries)
    traces = {inquiry.name: inquiry.traces() for inquiry in inquiries}
    for inquiry in inquiries:
        if not traces[inquiry.name]:
            cause = next(iter(inquiry.errors.values()), f"See {folder / REPORT_FILE}.")
            raise InputError(f"There is no usable trace from '{inquiry.name}'. {cause}")
    return traces
