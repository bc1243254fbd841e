"""Recording and replaying the routing of a model's MoE layers."""
