# A 70B model on two hosts with two 40 GB cards each: a stage on each host, cut over its cards. On each host, run
# torchrun --nnodes 2 --nproc-per-node 2 --node-rank N --master-addr FIRST -m litgen generate_sequentially --config THIS
checkpoint: meta-llama/Llama-3.3-70B-Instruct
processes: 2
tensor_parallel: 2
max_new_tokens: 512
