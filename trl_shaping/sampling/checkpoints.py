"""What can be known of a checkpoint without loading its weights."""

import hashlib
import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig
from transformers.utils import cached_file, find_adapter_config_file

_BLOCKS, _BLOCK_BYTES = 64, 65_536


def adapter_config(checkpoint: str) -> dict[str, Any] | None:
    file = find_adapter_config_file(checkpoint)
    return json.loads(Path(file).read_text()) if file else None


def base_model(checkpoint: str) -> str:
    adapter = adapter_config(checkpoint)
    return adapter["base_model_name_or_path"] if adapter else checkpoint


def load_tokenizer(checkpoint: str, trust_remote_code: bool = False) -> Any:
    """An adapter's own if it was saved with one, and otherwise its base model's."""
    source = checkpoint
    if adapter_config(checkpoint):
        try:
            cached_file(checkpoint, "tokenizer_config.json")
        except OSError:
            source = base_model(checkpoint)
    return AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)


def lacks_chat_template(checkpoint: str | None, trust_remote_code: bool = False) -> bool:
    """False too for a checkpoint that cannot be read, which is reported when it is loaded."""
    try:
        return checkpoint is not None and load_tokenizer(checkpoint, trust_remote_code).chat_template is None
    except (OSError, ValueError):
        return False


def end_token_ids(checkpoint: str, tokenizer: Any) -> list[int]:
    try:
        ends = GenerationConfig.from_pretrained(base_model(checkpoint)).eos_token_id
    except OSError:
        ends = None
    return sorted({tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None})


def weights_fingerprint(checkpoint: str) -> str | None:
    """For a local folder: a hash of blocks spread over its weight files, which changes when it is trained again."""
    files = sorted([*Path(checkpoint).glob("*.safetensors"), *Path(checkpoint).glob("*model*.bin")])
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            for block in range(_BLOCKS):
                file.seek(block * path.stat().st_size // _BLOCKS)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16] if files else None
