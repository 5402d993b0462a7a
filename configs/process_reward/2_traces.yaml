# Four teachers, as in the EARS paper. Each question is one paid call to each, so try it with --max_questions 10 first.
# Hardware: 1 GPU of 80 GB.
# Command: traces.
dataset_name: mctaco
output_dir: runs/process-reward/traces

weak_traces: {model_name_or_path: runs/process-reward/grpo, temperature: 0.9, max_new_tokens: 512}
traces_per_question: 4

teachers:
  - name: gpt-6.2-sol
    base_url: https://api.openai.com/v1
    model: gpt-6.2-sol  # the paper's gpt-5 was shut down on 2026-12-11
    api_key_env: OPENAI_API_KEY
  - name: gemini-3.8-flash
    base_url: https://generativelanguage.googleapis.com/v1beta/openai/
    model: gemini-3.8-flash  # the paper's gemini-2.5-flash is listed as deprecated from 2026-12-01
    api_key_env: GEMINI_API_KEY
  - name: deepseek-r1
    base_url: https://openrouter.ai/api/v1
    model: deepseek/deepseek-r1
    api_key_env: OPENROUTER_API_KEY
  - name: qwen3-next-80b-a3b-thinking
    base_url: https://openrouter.ai/api/v1
    model: qwen/qwen3-next-80b-a3b-thinking
    api_key_env: OPENROUTER_API_KEY

embedding_model: sentence-transformers/all-roberta-large-v1
