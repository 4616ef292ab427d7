#!/bin/sh
# Llama 7B on 4 nodes of 8 GPUs, with about 1,000 instruction records: fewer than one step asks for.
# Run it on each node, in a shared folder that holds train.json and eval.json:
#
#     NODE=0 FIRST_NODE=its-name sh llama_fsdp.sh
#
# Further flags are passed on, such as --target_epsilon 8.
exec torchrun --nnodes "${NODES:-4}" --nproc_per_node "${GPUS:-8}" --node_rank "$NODE" \
  --master_addr "$FIRST_NODE" --master_port "${PORT:-29500}" -m truetune train \
  --model_name_or_path "${MODEL:-huggyllama/llama-7b}" --output_dir out \
  --data_path train.json --eval_data_path eval.json --model_max_length 1024 --num_train_epochs 30 \
  --per_device_train_batch_size 2 --per_device_eval_batch_size 8 --gradient_accumulation_steps 32 \
  --evaluation_strategy steps --eval_steps 10 --save_strategy steps --save_steps 200 \
  --save_total_limit 1 --learning_rate 5e-6 --weight_decay 0. --warmup_ratio 0.03 \
  --lr_scheduler_type cosine --logging_steps 50 --fsdp "full_shard auto_wrap" \
  --fsdp_transformer_layer_cls_to_wrap LlamaDecoderLayer --bf16 True --tf32 True "$@"
