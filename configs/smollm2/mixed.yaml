# Maths by the verifier, multiple choice by the set reward, and open questions by a judge, in one run.
# It needs open_questions.jsonl with a `question` in each row, and an OpenAI-compatible server for the judge.
# Hardware: a CPU.
# Command: train.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/smollm2/mixed

datasets:
  - {name: gsm8k, source: maths, weight: 2}
  - {name: mctaco, source: choices}
  - {name: open_questions.jsonl, source: open}

reward_funcs:
  - {name: math_correctness_reward, sources: [maths]}
  - {name: set_correctness_reward, sources: [choices]}
  - name: JudgeReward
    sources: [open]
    model: Qwen/Qwen2.5-7B-Instruct
    base_url: http://localhost:8000/v1
    rubric: A better reply answers the question correctly, and gives a reason that a newcomer can follow.

method:
  - {name: explore, sources: [maths]}
  - {name: maxrl, sources: [choices]}

max_steps: 10
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
num_generations: 8
max_completion_length: 128
learning_rate: 1e-6
activation_checkpointing: false

logging_steps: 1
save_strategy: "no"
