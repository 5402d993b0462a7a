"""Similarity targets (EARS, Eq. 18-20), and the Parquet file that holds them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from datasets import Dataset, Features, List, Value
from tqdm.auto import tqdm

from .._utils.errors import InputError
from .._utils.files import atomic_write
from ..embeddings import Embedder, as_embedder
from ..runs.versions import require_readable

DEFAULT_TARGET_EMBEDDER = "sentence-transformers/all-roberta-large-v1"
TARGETS_FILE = "targets.parquet"
FORMAT_VERSION = 1

_VERSION_KEY = b"trl_shaping_targets_version"
_TEXTS_PER_CALL = 128
# The teachers are a column, so that they survive filtering, concatenation and the Hub.
_FEATURES = Features(
    question=Value("string"), reasoning=Value("string"), scores=List(Value("float32")), teachers=List(Value("string"))
)


def similarity_targets(
    weak_traces: Mapping[str, Sequence[str]],
    teacher_traces: Mapping[str, Mapping[str, str]],
    embedding_model: str | Embedder = DEFAULT_TARGET_EMBEDDER,
) -> Dataset:
    """A row for each distinct weak trace, with its cosine to each teacher's trace for the same question.

    Args:
        weak_traces: For each question, its weak traces.
        teacher_traces: For each teacher's name, its trace for each question. Where one is missing or empty, the score
            is None. A question that no teacher answered has no rows.
        embedding_model: A sentence-transformers name or model, or a function from a list of texts to their vectors.
    """
    rows = []
    for question, traces in weak_traces.items():
        if isinstance(traces, str):
            raise InputError("weak_traces must map each question to a list of traces, but one is a string.")
        strong = [(by_question.get(question) or "").strip() for by_question in teacher_traces.values()]
        if any(strong):
            rows += [(question, trace, strong) for trace in dict.fromkeys(map(str.strip, traces)) if trace]
    if not rows:
        raise InputError("No question has both a weak trace and a teacher's trace.")
    texts: set[str] = set()
    for _, trace, strong in rows:
        texts.update(filter(None, (trace, *strong)))
    # Texts of a similar length need little padding.
    unit = _unit_vectors(sorted(texts, key=lambda text: (-len(text), text)), as_embedder(embedding_model, None))

    columns: dict[str, list[object]] = {name: [] for name in _FEATURES}
    for question, trace, strong in rows:
        columns["question"].append(question)
        columns["reasoning"].append(trace)
        columns["scores"].append([(unit[trace] @ unit[text]).item() if text else None for text in strong])
        columns["teachers"].append(list(teacher_traces))
    return Dataset.from_dict(columns, _FEATURES)


def save_targets(targets: Dataset, folder: Path, embedding_model: str) -> Path:
    table = targets.with_format("arrow")[:]
    notes = {_VERSION_KEY: str(FORMAT_VERSION), b"embedding_model": embedding_model}
    with atomic_write(folder / TARGETS_FILE) as unfinished:
        pq.write_table(table.replace_schema_metadata(table.schema.metadata | notes), unfinished)
    return folder / TARGETS_FILE


def read_targets(file: Path) -> Dataset:
    try:
        table = pq.read_table(file)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read '{file}': {error}") from error
    require_readable(file, int((table.schema.metadata or {}).get(_VERSION_KEY, FORMAT_VERSION)), FORMAT_VERSION)
    return Dataset(table)


def _unit_vectors(texts: list[str], embed: Embedder) -> dict[str, torch.Tensor]:
    vectors: dict[str, torch.Tensor] = {}
    with tqdm(total=len(texts), desc="Embedding", unit="text", delay=2) as progress:
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            batch = texts[start : start + _TEXTS_PER_CALL]
            embedded = torch.as_tensor(embed(batch)).float().cpu()
            if not embedded.isfinite().all():
                raise ValueError("The embedding model returned NaN or infinity.")
            vectors.update(zip(batch, torch.nn.functional.normalize(embedded, dim=1), strict=True))
            progress.update(len(batch))
    return vectors
