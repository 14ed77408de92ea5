# Qwen2.5-7B with LoRA on one H100. Adapters want about ten times the rate of whole weights.
extends: paper
model:
  path: Qwen/Qwen2.5-7B-Instruct
train: {lora_rank: 32, lr: 1.0e-5, micro_batch_tokens: 4096}
