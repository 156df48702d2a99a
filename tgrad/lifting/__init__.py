"""What torch.func's transforms make of a graph: `batching` is vmap on the IR, and `derived` has the rest."""
