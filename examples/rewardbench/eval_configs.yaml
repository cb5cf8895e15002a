# One entry for each model. Run them here with `engine run eval_configs.yaml`,
# or write a Beaker job for each with `engine beaker eval_configs.yaml --image IMAGE`.

# A sequence classifier.
Skywork/Skywork-Reward-V2-Qwen3-0.6B:
  chat_template: # empty: the tokenizer's own
  batch_size: 16
  quantized: false
  torch_dtype: bfloat16
  dpo: false

# A policy trained by DPO, scored against the model that it started from.
HuggingFaceH4/zephyr-7b-beta:
  ref_model: HuggingFaceH4/mistral-7b-sft-beta
  batch_size: 4
  quantized: false
  num_gpus: 2
  dpo: true

# A judge in vLLM. Its name selects the prometheus format.
prometheus-eval/prometheus-7b-v2.0:
  num_gpus: 1
  generative: true
