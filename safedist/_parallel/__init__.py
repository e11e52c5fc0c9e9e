"""How ranks share a model: summing gradients, batch norm, and the order of collectives."""
