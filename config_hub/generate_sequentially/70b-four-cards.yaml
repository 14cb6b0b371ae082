# A 70B model in bf16 on four cards of 40 GB or more.
checkpoint: meta-llama/Llama-3.3-70B-Instruct
devices: 4
precision: bf16-true
max_seq_length: 8192
max_new_tokens: 512
