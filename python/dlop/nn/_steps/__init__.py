"""How a list of ops runs: as one fused step where it can, and otherwise as torch.nn would run it."""
