"""`MemoryBudget`: a budget for any Paddle program, which only moves bytes and so needs to know nothing of it."""
