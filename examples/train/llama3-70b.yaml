# A full fine-tune of Llama 3 70B on 64 GPUs of 80 GB. llama3-70b.slurm runs it, and gives the data and the folder.
model: meta-llama/Meta-Llama-3-70B

seq_len: 4096
batch_size: 128  # two micro-batches on each of 64 GPUs. Keep it if the number of GPUs changes.
micro_batch_size: 1
epochs: 1
lr: 1e-5
warmup: 0.03

save_every: 200
keep: 2  # each holds 850 GB: fp32 weights and two moments of AdamW
validate_every: 200
peak_tflops: 989  # an H100 SXM in bf16
