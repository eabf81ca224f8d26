"""`out = x @ weight.T + bias`, in fp16 or bf16."""
