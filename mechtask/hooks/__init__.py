"""Interventions, and the TransformerLens hooks made from them."""
