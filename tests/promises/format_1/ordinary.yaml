model_name_or_path: model
data_path: records.jsonl
use_cpu: true
global_batch_size: 5
learning_rate: 1e-2
output_dir: ordinary
