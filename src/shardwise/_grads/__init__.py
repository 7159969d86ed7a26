"""From autograd to gradients that are averaged over the ranks."""
