"""Forward attention with grouped queries, on dense or paged keys and values, in fp16 or bf16."""
