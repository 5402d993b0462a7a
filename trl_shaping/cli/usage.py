"""The short help of each command. The full list of keys comes from TRL, which takes seconds to import."""

from typing import NamedTuple


class Usage(NamedTuple):
    summary: str
    arguments: str
    details: str

    def help(self, command: str) -> str:
        return f"usage: trl-shaping {command} {self.arguments}\n\n{self.summary}\n{self.details}"


_CONFIG_ARGUMENTS = "[--config FILE] [--KEY VALUE ...]"
_KEYS_ARE_FLAGS = "\nEvery key of the YAML file is also a flag, and a flag wins. --help-all lists them all.\n"
_SHARED_KEYS = f"""{_KEYS_ARE_FLAGS}
  --model_name_or_path   a Hub id or a folder
  --dataset_name         a known task (see `trl-shaping data --help`), a Hub id or a file
  --dataset_path         a local copy of a known task
  --output_dir           where checkpoints and the final model go
  --use_peft             train a LoRA adapter"""

_PLAN_FLAGS = """
  --only                only the runs with these labels
  --seeds, --output_dir in place of the config's
  --set                 a mapping of settings for every run, such as '{max_steps: 10, eval: {max_questions: 50}}'
  --dataset_path        a folder with local copies of the known tasks"""

COMMANDS = {
    "train": Usage(
        "Train with GRPO, EARS, VANE or your own method.",
        _CONFIG_ARGUMENTS,
        _SHARED_KEYS
        + """
  --method               one or more of grpo, ears, vane, dapo, entropy_reg, ent_adv, clip_cov, kl_cov and dotted paths
  --reward_funcs         one or more names, dotted paths or '{name: ..., weight: ...}'
  --answer_extractor     auto, choices, math or a dotted path
  --skip_zero_advantage, --share_prompts, --log_rollouts, --log_rollouts_steps, --log_uncertainty
  --ears_alpha, --ears_decay, --ears_top_k, --ears_unbiased_std, --ears_max_advantage
  --vane_outcome, --vane_balance, --vane_intensity, --vane_errors, --vane_clamp_novelty
  --vane_embedding_model, --vane_embedding_device, --vane_embedding_dtype""",
    ),
    "sft": Usage("Fine-tune on a task's traces and answers.", _CONFIG_ARGUMENTS, _SHARED_KEYS),
    "data": Usage(
        "Show a task's counts and a few of its prompts.",
        "TASK [--path PATH] [--split NAME] [--options MAPPING] [--show N]",
        """
TASK is a Hub id, a CSV, TSV, JSON, JSON Lines or Parquet file, or one of:
  mctaco, mmlu_multi, number_sets, number_sets_hard, sums, dapo_math, gsm8k, aime24, aime25, amc, math500, minerva,
  olympiadbench, arc_challenge, mmlu_pro

  --path      a local copy of a known task
  --split     only this split
  --options   those of load_task, such as '{chat: false, columns: {question: Frage}}'
  --show      how many rows to print (default: 3)""",
    ),
    "eval": Usage(
        "Evaluate a model or an adapter on tasks, or score existing completions.",
        _CONFIG_ARGUMENTS,
        _KEYS_ARE_FLAGS
        + """
  --model_name_or_path   a Hub id or a folder, of a model or a LoRA adapter
  --tasks                one or more known tasks, Hub ids, files or '{name: ..., num_samples: ...}'
  --dataset_path         a folder with local copies of the known tasks
  --completions          a file to score, in place of a model
  --output_dir           where the samples and results.json go; a second run carries on from it
  --num_samples          samples a question (default: 32 for AIME and AMC, else 1)
  --trained_on           mctaco or mmlu_multi, for EM-OOD
  --temperature, --top_p, --max_new_tokens, --batch_size, --max_questions, --use_vllm, --vllm_server_base_url""",
    ),
    "traces": Usage(
        "Collect weak traces and teachers' traces, and write the reward model's targets.",
        _CONFIG_ARGUMENTS,
        _KEYS_ARE_FLAGS
        + """
  --dataset_name         the task whose questions are used; also --dataset_path and --max_questions
  --weak_traces          '{model_name_or_path: ...}', '{base_url: ..., model: ...}' or '{file: ...}'
  --traces_per_question  how many weak traces a model is asked for
  --teachers             one or more such mappings, each with a name; an endpoint's key is named by api_key_env
  --teacher_prompt       what teachers are asked, with {question} and {answer}
  --embedding_model      a sentence-transformers model
  --output_dir           where the replies and the targets go; a second run carries on from it
  --retry_unusable       ask again for saved replies that are empty, refused or cut off""",
    ),
    "reward-model": Usage(
        "Train the process reward model on the targets from `traces`.",
        _CONFIG_ARGUMENTS,
        _KEYS_ARE_FLAGS
        + """
  --model_name_or_path   the backbone: a Hub id or a folder
  --dataset_name         the output_dir of `traces`, or a file or a Hub id with such rows
  --test_split_size      the share of questions to hold out
  --output_dir           where checkpoints and the final model go
  --use_peft             train with LoRA""",
    ),
    "replay": Usage(
        "Recompute logged rollouts' advantages under other methods, with no policy.",
        "SOURCE [--method METHOD ...] [--embedding_model NAME] [--columns MAPPING] [--output FILE]",
        """
SOURCE is a run's folder, or a file of grouped completions and rewards.

  --method             each is grpo, ears, vane, own, a dotted path, '{name: ears, alpha: 1}' or a list such as
                       '[vane, ears]' (default: grpo, own, ears and vane, as far as the source allows)
  --embedding_model    embed the completions with this sentence-transformers model
  --columns            a file's own column names, such as '{completion: code, reward: score}'
  --answer_extractor   for a file: auto, choices, math or a dotted path
  --output             a .parquet file for every rollout's advantages""",
    ),
    "report": Usage(
        "Write one HTML page of curves, tables and groups from runs' rollout logs.",
        "RUN [RUN ...] [--output FILE]",
        "\n  --output   the page (default: report.html)",
    ),
    "sweep": Usage(
        "Train and evaluate a grid of settings and seeds. A second call carries on.",
        "--config FILE [--dry_run] [--only LABEL ...] [--jobs N] [--accelerate_config FILE]",
        _PLAN_FLAGS
        + """
  --dry_run             list the jobs and their states
  --jobs                how many runs at once, on a CPU or on one GPU
  --accelerate          train through `accelerate launch`
  --accelerate_config   the same, with this config file; --accelerate_args='...' passes further arguments""",
    ),
    "compare": Usage(
        "Print a sweep's table, or compare evaluations, with paired intervals.",
        "(SWEEP_CONFIG | EVAL_FOLDER ...) [--baseline LABEL] [--metrics NAME ...] [--training] [--plot FILE]",
        _PLAN_FLAGS
        + """
  --baseline            the label to compare with (default: the sweep's, or the first folder)
  --metrics             such as exact_match, f1 or pass@4
  --training            add K_eff, coverage, uncertainty and length from the rollout logs
  --plot                an image of the differences""",
    ),
    "warm-start": Usage(
        "Make a tiny model that has learned a generated task from careless traces.",
        _CONFIG_ARGUMENTS,
        _KEYS_ARE_FLAGS
        + """
  --dataset_name   number_sets, number_sets_hard or sums
  --output_dir     gets the model in warm-start/, and four teachers' correct traces
  --max_steps, --seed""",
    ),
    "quickstart": Usage(
        "Train a tiny model with GRPO, EARS and VANE on a CPU, with no download.",
        "[--output_dir FOLDER] [--seed N] [--warm_start_only]",
        """
  --output_dir        where the configs, models, report and summary.json go (default: runs/quickstart)
  --seed              the seed of the model, the training and the sampling (default: 0)
  --warm_start_only   stop once FOLDER/warm-start holds a model to experiment with""",
    ),
}
