"""The learner: a model's forward pass, backward pass and optimizer, on DeepSpeed."""
