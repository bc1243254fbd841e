"""`apply_experts` and its back ends."""
