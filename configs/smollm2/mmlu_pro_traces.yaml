# Four models' published MMLU-Pro outputs as teachers.
# They are in eval_results/ of TIGER-AI-Lab/MMLU-Pro (Wang et al., 2024). data/mmlu_pro_sample/<model>.jsonl holds each
# archive's records for the 20 lowest question_ids of each category, among those on which the four archives agree.
# Hardware: a CPU.
# Command: traces.
dataset_name: data/mmlu_pro_sample/gemini-1.5-pro-002.jsonl
output_dir: runs/smollm2/mmlu-pro-traces

weak_traces:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
  temperature: 0.9
  max_new_tokens: 192
  batch_size: 32
traces_per_question: 2

teachers:
  - {file: data/mmlu_pro_sample/DeepSeek-Coder-V2.jsonl, column: model_outputs}
  - {file: data/mmlu_pro_sample/Meta-Llama-3_1-70B-Instruct.jsonl, column: generated_text}
  - {file: data/mmlu_pro_sample/gemini-1.5-flash-002.jsonl, column: model_outputs}
  - {file: data/mmlu_pro_sample/gemini-1.5-pro-002.jsonl, column: model_outputs}

embedding_model: sentence-transformers/all-MiniLM-L6-v2
