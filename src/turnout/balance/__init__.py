"""Load balancing in training: auxiliary losses, and the selection biases of aux-loss-free balancing."""
