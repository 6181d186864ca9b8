"""Fine-tune with the transformers Trainer. Run it again, and it resumes.

torchrun --nproc-per-node 2 hf_trainer.py [MODEL]
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer, TrainingArguments

import twinshard

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
gpu = torch.cuda.is_available()
args = TrainingArguments(
    "out/trainer",
    use_cpu=not gpu,
    bf16=gpu,
    max_steps=4,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=2,
    save_steps=2,
    save_total_limit=1,
)

tokenizer = AutoTokenizer.from_pretrained(name)
tokens = tokenizer(topics["specialnames"][:8000], return_tensors="pt").input_ids[0]
rows = [{"input_ids": row, "labels": row} for row in tokens.split(32)[:-1]]

# Each rank reads only its own part. An unsharded model works too: the trainer then shards it.
model = twinshard.from_pretrained(name, dtype=torch.float32, param_dtype=torch.bfloat16 if gpu else None)
trainer = twinshard.hf.Trainer(model, args, train_dataset=rows[4:], eval_dataset=rows[:4], processing_class=tokenizer)
trainer.train(resume_from_checkpoint=any(Path(args.output_dir).glob("checkpoint-*/trainer_state.json")))
trainer.save_model("out/trainer/final")  # on every rank
