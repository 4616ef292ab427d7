model_name_or_path: model
data_path: labelled.jsonl
eval_data_path: labelled.jsonl
use_cpu: true
global_batch_size: 5
max_steps: 2
output_dir: synthetic
noise_multiplier: 2
labels: ["no", "rare", "yes"]
count: 6
