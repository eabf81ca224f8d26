"""What may run: engines, problems, targets, and the descriptors and expressions that define them."""
