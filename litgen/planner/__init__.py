"""Which device holds what: a pure function of a model's shape and the memory budgets."""
