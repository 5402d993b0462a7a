"""What can be known of a checkpoint without loading its weights."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file, find_adapter_config_file

from .._utils.errors import InputError
from .._utils.names import as_list

_BLOCKS = 64
_BLOCK_BYTES = 65_536
_LAST_WORDS = "Last words"
ENDED_CHAT = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _LAST_WORDS}]


@contextmanager
def loading_model(checkpoint: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the model '{checkpoint}': {error}") from error


def adapter_config(checkpoint: str) -> dict[str, Any] | None:
    file = find_adapter_config_file(checkpoint)
    return json.loads(Path(file).read_text()) if file else None


def base_model(checkpoint: str) -> str:
    adapter = adapter_config(checkpoint)
    return adapter["base_model_name_or_path"] if adapter else checkpoint


def load_tokenizer(checkpoint: str, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    """An adapter's own tokenizer if it was saved with one, and otherwise its base model's."""
    origin = checkpoint
    if adapter_config(checkpoint):
        try:
            cached_file(checkpoint, "tokenizer_config.json")
        except OSError:
            origin = base_model(checkpoint)
    return AutoTokenizer.from_pretrained(origin, trust_remote_code=trust_remote_code)


def lacks_chat_template(checkpoint: str | None, trust_remote_code: bool = False) -> bool:
    """It is False for a checkpoint that cannot be read, because loading it will report that fault."""
    try:
        return checkpoint is not None and load_tokenizer(checkpoint, trust_remote_code).chat_template is None
    except (OSError, ValueError):
        return False


def end_token_ids(checkpoint: str, tokenizer: PreTrainedTokenizerBase, is_chat: bool) -> list[int]:
    """The tokens that end a completion.

    A chat also ends where its template ends a turn, and neither a base model nor its adapter lists that token.
    """
    try:
        ends = GenerationConfig.from_pretrained(base_model(checkpoint)).eos_token_id
    except OSError:
        ends = None
    closing = end_of_turn(tokenizer) if is_chat else None
    return sorted({token for token in (tokenizer.eos_token_id, closing, *as_list(ends)) if token is not None})


def end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    if not tokenizer.chat_template:
        return None
    return closing_token(tokenizer.apply_chat_template(ENDED_CHAT, tokenize=False), tokenizer)


def closing_token(chat: str, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The special token with which a template has ended `ENDED_CHAT`, if it has one."""
    ending = chat.rpartition(_LAST_WORDS)[2].rstrip()
    last = tokenizer(ending, add_special_tokens=False)["input_ids"][-1:]
    return next((token for token in last if token in tokenizer.added_tokens_decoder), None)


def model_window(checkpoint: str, trust_remote_code: bool) -> int | None:
    """The most tokens of a prompt and its completion, as vLLM works it out. None if the model has no such limit."""
    config = AutoConfig.from_pretrained(base_model(checkpoint), trust_remote_code=trust_remote_code).get_text_config()
    window = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    # Past its original length, longrope changes the positions of the earlier tokens too.
    if rope.get("rope_type") == "longrope":
        return getattr(config, "original_max_position_embeddings", window)
    # With the other kinds of scaling, the config's window is already the stretched one.
    is_stretched = rope.get("rope_type") in ("linear", "dynamic")
    return window and int(window * (rope["factor"] if is_stretched else 1))


def weights_fingerprint(checkpoint: str) -> str | None:
    """A hash of blocks spread over a local folder's weights. It changes if the model is trained again."""
    files = sorted([*Path(checkpoint).glob("*.safetensors"), *Path(checkpoint).glob("*model*.bin")])
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            for block in range(_BLOCKS):
                file.seek(block * path.stat().st_size // _BLOCKS)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16] if files else None
