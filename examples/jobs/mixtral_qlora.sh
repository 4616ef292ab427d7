#!/bin/sh
# Mixtral in 4 bits, with LoRA and checkpointing, on a file of conversations and 4 GPUs:
#
#     CHATS=chats.jsonl sh mixtral_qlora.sh
#
# Further flags are passed on, such as --fsdp or --target_epsilon 8.
exec accelerate launch --multi_gpu --num_processes "${GPUS:-4}" -m truetune train \
  --model_name "${MODEL:-mistralai/Mixtral-8x7B-v0.1}" --dataset_name "$CHATS" --batch_size 1 \
  --gradient_accumulation_steps 1 --learning_rate 2e-4 --save_steps 200_000 --use_peft \
  --peft_lora_r 16 --peft_lora_alpha 32 --target_modules q_proj k_proj v_proj o_proj \
  --load_in_4bit --seq_length 1024 --gradient_checkpointing True "$@"
