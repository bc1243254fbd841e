"""The sums that are left when the tokens are gone."""
