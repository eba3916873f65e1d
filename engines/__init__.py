"""The target's side of a round. Each engine is a subpackage, so importing this one loads none of them."""
