"""The short help of each command. The full list of keys comes from TRL, which takes seconds to import."""

from typing import NamedTuple


class Usage(NamedTuple):
    summary: str
    arguments: str
    details: str

    def help(self, command: str) -> str:
        return f"usage: trl-shaping {command} {self.arguments}\n\n{self.summary}\n{self.details}"


_CONFIG_ARGUMENTS = "[--config FILE] [--KEY VALUE ...]"
_SHARED_KEYS = """
Every key of the YAML file is also a flag, and a flag wins. --help-all lists them all, with TRL's.

  --model_name_or_path   a Hub id or a folder
  --dataset_name         mctaco, dapo_math, gsm8k, number_sets, a Hub id or a file
  --dataset_path         a local copy of a known task
  --output_dir           where checkpoints and the final model go
  --use_peft             train a LoRA adapter"""

COMMANDS = {
    "train": Usage(
        "Train with GRPO, EARS, VANE or your own method.",
        _CONFIG_ARGUMENTS,
        _SHARED_KEYS
        + """
  --method               one or more of grpo, ears, vane and dotted paths
  --reward_funcs         one or more names, dotted paths or '{name: ..., weight: ...}'
  --answer_extractor     auto, choices, math or a dotted path
  --ears_alpha, --ears_decay, --ears_top_k, --ears_unbiased_std, --ears_max_advantage
  --vane_outcome, --vane_balance, --vane_intensity, --vane_errors, --vane_clamp_novelty, --vane_embedding_model""",
    ),
    "sft": Usage("Fine-tune on a task's traces and answers.", _CONFIG_ARGUMENTS, _SHARED_KEYS),
    "quickstart": Usage(
        "Train a tiny model with GRPO, EARS and VANE on a CPU, with no download.",
        "[--output_dir FOLDER] [--seed N] [--warm_start_only]",
        """
  --output_dir        where the configs, models, plot and summary.json go (default: runs/quickstart)
  --seed              the seed of the model, the training and the sampling (default: 0)
  --warm_start_only   stop once FOLDER/warm-start holds a model to experiment with""",
    ),
}
