"""A mixture of experts: routing, both products, the activation and the weighted sum."""
