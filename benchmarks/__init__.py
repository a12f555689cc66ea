"""Speed and accuracy measurements, beside the peers."""
