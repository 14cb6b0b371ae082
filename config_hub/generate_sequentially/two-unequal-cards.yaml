# A 70B model on cards of 32 and 24 GB. `litgen plan` with the same flags shows the split first.
checkpoint: meta-llama/Llama-3.3-70B-Instruct
devices: [cuda:0, cuda:1]
quantize: int4
max_new_tokens: 512
