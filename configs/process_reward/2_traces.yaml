# The EARS paper's four teachers. Each question is one paid call to each, so try it with --max_questions 10 first.
dataset_name: mctaco
output_dir: runs/process-reward/traces

weak_traces: {model_name_or_path: runs/process-reward/grpo, temperature: 0.9, max_new_tokens: 512}
traces_per_question: 4

teachers:
  - name: gpt-5
    base_url: https://api.openai.com/v1
    model: gpt-5
    api_key_env: OPENAI_API_KEY
  - name: gemini-2.5-flash
    base_url: https://generativelanguage.googleapis.com/v1beta/openai/
    model: gemini-2.5-flash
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
