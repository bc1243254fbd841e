"""Router logs from any framework: files of probabilities or logits, with a row for each token."""
