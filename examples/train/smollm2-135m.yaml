# Fine-tune SmolLM2-135M on the Python language reference. It runs on two CPU cores:
#
#     twinshard train examples/train/smollm2-135m.yaml
#     twinshard export runs/smollm2-135m smollm2-python
#
# Add `--data my-chats.jsonl --epochs 2` for your own data, and `--lora-rank 16 --lr 2e-4` for LoRA.
model: HuggingFaceTB/SmolLM2-135M
out: runs/smollm2-135m

seq_len: 256
batch_size: 4
steps: 12
lr: 1e-4
warmup: 2

validate_every: 4
keep: 1
prompt: 'The "with" statement'
