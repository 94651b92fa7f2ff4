"""Layers and numbers: what each layer reads, the exact route, the Jacobian and the planner."""
